//go:build !amd64 || purego || race

package host

func joinVectors(_, _ []byte, _, _ int) (done int)  { return 0 }
func splitVectors(_, _ []byte, _, _ int) (done int) { return 0 }
