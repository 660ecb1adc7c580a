package peer

import "golang.org/x/sys/unix"

// connectedUser returns the user that connected to a Unix socket, even if it has gone since.
func connectedUser(fd int) (int, error) {
	credentials, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(credentials.Uid), nil
}
