package random

import "testing"

// A GPU's kernels compute the same numbers, so they must not change on the host alone.
func TestTheNumbersAreSplitMix64s(t *testing.T) {
	for i, want := range []uint64{0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4, 0x06c45d188009454f} {
		if got := Key(0).Number(i); got != want {
			t.Errorf("number %d is %#x, want %#x", i, got, want)
		}
	}
	if key := New(0); key != 0xe220a8397b1dcdaf {
		t.Errorf("seed 0 has the key %#x", key)
	}
	if rank, fraction := Key(0).Below(0, 256), Key(0).Fraction(0); rank != 0xe2 || int(fraction*256) != 0xe2 {
		t.Errorf("the rank is %d and the fraction %v, want the number's high bits", rank, fraction)
	}
}

func TestSkipGoesOnWithTheSameSequence(t *testing.T) {
	if key := New(7); key.Skip(1000).Number(5) != key.Number(1005) {
		t.Error("number 5 after skipping 1000 is not number 1005")
	}
}
