package state

import "math/bits"

// slotSet is a bitmap that takes memory only for the pages in which it has had members.
type slotSet struct {
	pages []*[pageSlots / 64]uint64
	count int
	// It has no member from emptyFrom up to emptyTo. Remembering that makes a series of calls of first linear.
	emptyFrom, emptyTo int
}

const pageSlots = 4096

// word returns the word that has a slot's bit, or nil if its page is missing.
func (s *slotSet) word(slot int) *uint64 {
	if page := slot / pageSlots; page < len(s.pages) && s.pages[page] != nil {
		return &s.pages[page][slot%pageSlots/64]
	}
	return nil
}

// add reports whether the slot is new.
func (s *slotSet) add(slot int) bool {
	if page := slot / pageSlots; s.word(slot) == nil {
		s.pages = append(s.pages, make([]*[pageSlots / 64]uint64, max(0, page+1-len(s.pages)))...)
		s.pages[page] = new([pageSlots / 64]uint64)
	}
	word, bit := s.word(slot), uint64(1)<<(slot%64)
	if *word&bit != 0 {
		return false
	}
	*word |= bit
	s.count, s.emptyTo = s.count+1, 0
	return true
}

// remove reports whether the slot was there.
func (s *slotSet) remove(slot int) bool {
	word, bit := s.word(slot), uint64(1)<<(slot%64)
	if word == nil || *word&bit == 0 {
		return false
	}
	*word &^= bit
	s.count--
	return true
}

// first returns the lowest member from one slot up to another, or else that other.
func (s *slotSet) first(from, to int) int {
	slot := from
	if s.emptyFrom <= from {
		slot = max(from, s.emptyTo)
	}
	for slot < to {
		if word := s.word(slot); word == nil {
			slot += pageSlots - slot%pageSlots
		} else if rest := *word >> (slot % 64); rest == 0 {
			slot += 64 - slot%64
		} else {
			slot += bits.TrailingZeros64(rest)
			break
		}
	}
	s.emptyFrom, s.emptyTo = from, slot
	return min(slot, to)
}
