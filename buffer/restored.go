package buffer

import (
	"unicode/utf8"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// EndRestore readies a table that a checkpoint has filled. The workers have moved on since, so it ends what they had under way:
// their streams get gaps, their leases are void, and their open groups are dropped. The transaction must have done nothing else.
func (tx *Tx) EndRestore(t *Table) error {
	if err := tx.checkText(t); err != nil {
		return err
	}
	for _, c := range t.consumers {
		t.progressed(c, c.VoidLeases())
	}
	for t.groups != nil && t.groups.Counts().Open > 0 {
		oldest, _ := t.groups.Oldest()
		if err := tx.dropGroup(t, oldest, incomplete); err != nil {
			return err
		}
	}
	if t.HasEpisodes() {
		tx.Cut(t, nil, true)
	}
	return tx.endChange(t)
}

// checkText returns fault.Malformed unless all of a table's strings are UTF-8. It frees the transaction's scratch memory.
func (tx *Tx) checkText(t *Table) error {
	for i := range t.columns.Fields {
		if !t.columns.Fields[i].IsString {
			continue
		}
		field := column.FirstField + i
		for slots := range rows.Chunks(t.index) {
			for len(slots) > 0 {
				n, size := 0, 0
				for ; n < len(slots) && size < stepBytes; n++ {
					size += t.storage.Axis(field).Len(slots[n])
				}
				if err := tx.checkTextOf(t, field, take(&slots, n), size); err != nil {
					return t.wrap(err)
				}
			}
		}
	}
	return nil
}

// checkTextOf checks one string of some rows, which has size bytes in all.
func (tx *Tx) checkTextOf(t *Table, field int, slots []rows.Slot, size int) error {
	defer tx.Work.Reset()
	batch, err := tx.Work.Alloc(t.storage.GPU(), size)
	if err == nil {
		err = t.storage.Read(&tx.Tx, field, slots, batch)
	}
	if err == nil {
		err = tx.Gather(t.state)
	}
	if err != nil {
		return err
	}
	text, err := device.Read[byte](tx.Work, batch)
	for i := 0; i < len(slots) && err == nil; i++ {
		if !utf8.Valid(take(&text, t.storage.Axis(field).Len(slots[i]))) {
			err = fault.Malformed.Errorf("%q of row %d is not valid UTF-8", t.columns.All[field].Name, t.index.ID(slots[i]))
		}
	}
	return err
}
