package column

import (
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// FrameColumns are the columns that an append may give in place of a group's stacked fields, so as to send a frame once.
// They come last, and each member is the column of the first group, which the other groups' follow.
// In a table without frames they are both len(All).
type FrameColumns struct {
	Index int // _frame_index: for each row, the numbers of its frames
	Sent  int // _frames, which are numbered from 0
}

// Of returns the columns of a group.
func (f FrameColumns) Of(group int) FrameColumns {
	return FrameColumns{f.Index + group, f.Sent + group}
}

func (l *List) addFrameColumns(definition *schema.Table) {
	groups := definition.Frames
	l.Frames = FrameColumns{len(l.All), len(l.All) + len(groups)}
	l.groupOf = map[string]int{}
	for i, g := range groups {
		l.All = append(l.All, Column{Name: "_frame_index" + groups.Suffix(i), Spec: tensor.Spec{DType: tensor.Int32, Shape: []int{g.PerRow()}}})
		for _, name := range g.Fields {
			l.groupOf[name] = i
		}
	}
	for i, g := range groups {
		l.All = append(l.All, Column{Name: "_frames" + groups.Suffix(i), Spec: g.Frame(definition.Fields[g.Fields[0]].Spec)})
	}
}

// IsFrameIndex reports whether a column is the _frame_index of a group.
func (l *List) IsFrameIndex(column int) bool {
	return column >= l.Frames.Index && column < l.Frames.Sent
}

// IndexesFrames reports whether a batch has the _frame_index of any group.
func (l *List) IndexesFrames(in Batch) bool { return in[l.Frames.Index:l.Frames.Sent].Any() }

// IsIndexed reports whether a batch has a _frame_index that stands for a field.
func (l *List) IsIndexed(in Batch, field int) bool {
	return l.All[field].Role&Stacked != 0 && in.Has(l.indexOf(field))
}

func (l *List) indexOf(field int) int { return l.Frames.Index + l.groupOf[l.All[field].Name] }

// checkFrames checks that each group has both its _frames and its _frame_index, or neither.
func (l *List) checkFrames(in Batch) error {
	for group := range l.Frames.Sent - l.Frames.Index {
		switch c := l.Frames.Of(group); {
		case in.Has(c.Index) != in.Has(c.Sent):
			return fault.Invalid.Errorf("%q and %q go together, and one is missing", l.All[c.Sent].Name, l.All[c.Index].Name)
		case in.Has(c.Sent):
			if _, err := l.Rows(in, c.Sent); err != nil {
				return err
			}
		}
	}
	return nil
}
