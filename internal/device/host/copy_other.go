//go:build !amd64 || purego || race

package host

func copyNarrow(fields []field, first int, slots []int32, scatter bool) {
	copyNarrowPortably(fields, first, slots, scatter)
}

func copyCold(dst, src []byte)     { copy(dst, src) }
func copyUncached(dst, src []byte) { copy(dst, src) }
func finishUncached()              {}
