package rows

// SkipTo makes an id the next one, as if rows had been appended up to it and removed. It must be no lower than the
// next id, and at most the capacity above that of any row that is held.
func (r *Ring) SkipTo(id ID) {
	oldest, next := r.Bounds()
	if id == next {
		return
	}
	if r.next.Set(id); oldest == next {
		r.oldest.Set(id)
		r.first.Set(int(id % ID(r.capacity)))
		return
	}
	var room [1024]Slot
	for ; next < id; next += ID(len(room)) {
		skipped := room[:min(len(room), int(id-next))]
		r.Domain.Range(int(r.Slot(next)), skipped)
		r.holes.put(true, skipped...)
	}
}
