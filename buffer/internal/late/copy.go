package late

import "github.com/replayring/replayring/buffer/internal/rows"

// Replace says which late fields a copied row has, whatever it had before.
func (f *Fields) Replace(slot rows.Slot, set Set) {
	if had := f.has.At(slot); had != set {
		f.count(had&^set, 1)
		f.count(set&^had, -1)
		f.has.Set(slot, set)
	}
}
