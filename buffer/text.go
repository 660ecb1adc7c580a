package buffer

import (
	"unicode/utf8"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// CheckText returns fault.Malformed unless all of a table's strings are UTF-8. It reads them all, so it is only for a table
// that a client has filled by a checkpoint. The transaction must have changed nothing, since its scratch memory is freed.
func (tx *Tx) CheckText(t *Table) error {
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
