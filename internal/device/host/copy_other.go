//go:build !amd64 || purego || race

package host

func copyBlock(fields []field, first int, slots, _ []int32, scatter bool) {
	copyBlockPortably(fields, first, slots, scatter)
}

func copyCold(dst, src []byte)     { copy(dst, src) }
func copyUncached(dst, src []byte) { copy(dst, src) }
func finishUncached()              {}
