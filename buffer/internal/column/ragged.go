package column

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/replayring/replayring/internal/fault"
)

// checkRagged checks that each ragged field of a batch is a list of steps, and that it and its _length come together.
func (l *List) checkRagged(in Batch) error {
	for _, length := range l.Lengths {
		lengths := &l.All[length]
		if in.Has(length) && !slices.ContainsFunc(lengths.Of, in.Has) {
			return fault.Invalid.Errorf("%q comes without any field on its axis", lengths.Name)
		}
		for _, i := range lengths.Of {
			switch field, got := &l.All[i], in[i].Shape; {
			case !in.Has(i):
			case !in.Has(length):
				return fault.Invalid.Errorf("%q is missing: it must say how many of the steps of %q each row has", lengths.Name, field.Name)
			case len(got) == 0 || !fits(got[1:], field.Shape) && !slices.Equal(got, []int{0}):
				return fault.Invalid.Errorf("%q has shape %v, want %s: the steps of all its rows, end to end", field.Name, got, withLead("steps", field.Shape))
			case got[0] > math.MaxInt32:
				return fault.TooLarge.Errorf("%q has %d steps, and the limit is %d", field.Name, got[0], math.MaxInt32)
			}
		}
	}
	return nil
}

// CheckLengths checks the values of a batch's _length against its axis's max, and against the fields that the batch has on that axis.
func (l *List) CheckLengths(in Batch, length int, lengths []int64, most int) error {
	axis, steps := &l.All[length], int64(0)
	for row, n := range lengths {
		if n < 0 || n > int64(most) {
			return fault.Invalid.Errorf("row %d has a length of %d in %s, and the axis %q takes 0 to %d", row, n, l.NamesOn(in, length), axis.Axis, most)
		}
		steps += n
	}
	for _, field := range axis.Of {
		if in.Has(field) && int64(in[field].Shape[0]) != steps {
			return fault.Invalid.Errorf("%q has %d steps, and the lengths in %q add up to %d; %s must have one length in each row",
				l.All[field].Name, in[field].Shape[0], axis.Name, steps, l.NamesOn(in, length))
		}
	}
	return nil
}

// NamesOn lists, for a message, the fields that a batch has on the axis of a _length.
func (l *List) NamesOn(in Batch, length int) string {
	var names []string
	for _, field := range l.All[length].Of {
		if in.Has(field) {
			names = append(names, strconv.Quote(l.All[field].Name))
		}
	}
	return strings.Join(names, " and ")
}

// CheckText checks that each row of a string field is UTF-8. The lengths must add up to the text's.
func (l *List) CheckText(field int, text []byte, lengths []int64) error {
	for row, n := range lengths {
		if !utf8.Valid(text[:n]) {
			return fault.Invalid.Errorf("%q of row %d is not valid UTF-8; keep bytes in a ragged uint8 field", l.All[field].Name, row)
		}
		text = text[n:]
	}
	return nil
}
