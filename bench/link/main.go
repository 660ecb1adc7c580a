//go:build linux

// Link is a cable with a delay, for kernels that lack netem. It joins two TUN devices, named near and far.
// Each line of its standard input sets the delay of each direction, such as 2ms, and is echoed. It ends when that input does.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	largestPacket  = 65535
	packetsOnCable = 1024
)

type packet struct {
	data []byte
	due  time.Time
}

var delay atomic.Int64

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func open(name string) int {
	device, err := unix.Open("/dev/net/tun", unix.O_RDWR, 0)
	must(err)
	request, err := unix.NewIfreq(name)
	must(err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	must(unix.IoctlIfreq(device, unix.TUNSETIFF, request))
	return device
}

// carry loses a packet whose read or write fails, as a cable would.
func carry(from, to int) {
	cable, spare := make(chan packet, packetsOnCable), make(chan []byte, packetsOnCable)
	go func() {
		for p := range cable {
			for wait := time.Until(p.due); wait > 0; wait = time.Until(p.due) {
				span := unix.NsecToTimespec(wait.Nanoseconds())
				_ = unix.Nanosleep(&span, nil) // Go's own timers round up to a millisecond
			}
			_, _ = unix.Write(to, p.data)
			select {
			case spare <- p.data[:largestPacket]:
			default:
			}
		}
	}()
	for {
		var data []byte
		select {
		case data = <-spare:
		default:
			data = make([]byte, largestPacket)
		}
		if n, err := unix.Read(from, data); err == nil {
			cable <- packet{data[:n], time.Now().Add(time.Duration(delay.Load()))}
		}
	}
}

func main() {
	near, far := open("near"), open("far")
	go carry(near, far)
	go carry(far, near)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		each, err := time.ParseDuration(lines.Text())
		must(err)
		delay.Store(int64(each))
		fmt.Println(lines.Text())
	}
}
