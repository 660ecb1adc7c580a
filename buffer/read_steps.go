package buffer

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// fieldSteps is one item of the parameter steps: a field, and the offsets in its stream to take it from.
type fieldSteps struct {
	field    string
	from, to int  // to is not included
	hasAxis  bool // false for FIELD:A, whose result has no axis for the offsets
}

// stepList is the parameter steps, in the order of the fields' names.
type stepList []fieldSteps

const (
	farthestOffset = 1 << 61 // keeps differences far from overflow
	longestRange   = math.MaxInt32
)

func parseSteps(p *Params, text string) error {
	list := make(stepList, 0, 4)
	for item := range strings.SplitSeq(text, ",") {
		s, err := parseFieldSteps(item)
		if err != nil {
			return err
		}
		list = append(list, s)
	}
	slices.SortFunc(list, func(a, b fieldSteps) int { return strings.Compare(a.field, b.field) })
	for i := 1; i < len(list); i++ {
		if list[i].field == list[i-1].field {
			return fmt.Errorf("want each field once, and %.300q is there twice", list[i].field)
		}
	}
	p.steps = list
	return nil
}

func parseFieldSteps(item string) (s fieldSteps, err error) {
	field, offsets, _ := strings.Cut(item, ":")
	from, to, hasAxis := strings.Cut(offsets, ":")
	s.field, s.hasAxis = strings.TrimSpace(field), hasAxis
	s.from, err = schema.ParseInt(from)
	if s.to = s.from + 1; hasAxis && err == nil {
		s.to, err = schema.ParseInt(to)
	}
	switch {
	case err != nil || s.field == "":
		return s, fmt.Errorf("want FIELD:A:B or FIELD:A with whole numbers, such as action:0:8, and not %.300q", item)
	case min(s.from, s.to) < -farthestOffset || max(s.from, s.to) > farthestOffset:
		return s, fmt.Errorf("want offsets from %d to %d", -farthestOffset, farthestOffset)
	case s.to <= s.from:
		return s, fmt.Errorf("want A below B in %.300q, which stands for the offsets from A to B-1", item)
	}
	return s, nil
}

func parsePad(p *Params, text string) error {
	if p.padsWithEdge = text == "edge"; text != "edge" && text != "zeros" {
		return errors.New("want zeros or edge")
	}
	return nil
}

func (list stepList) has(field string) bool {
	_, found := slices.BinarySearchFunc(list, field, func(s fieldSteps, field string) int { return strings.Compare(s.field, field) })
	return found
}

// leadingAlike returns the first items, for as long as they have the same offsets. The leaves of a nested field do.
func (list stepList) leadingAlike() stepList {
	n := 1
	for n < len(list) && list[n].from == list[0].from && list[n].to == list[0].to {
		n++
	}
	return list[:n]
}

func checkSteps(definition *schema.Table, list stepList) error {
	for _, s := range list {
		switch _, known := definition.Fields[s.field]; {
		case definition.Episodes == nil:
			return fault.Invalid.Errorf(`steps needs a table with "episodes", to know which rows follow each other`)
		case !known:
			return fault.Invalid.Errorf("steps: there is no field %.300q; the fields are %.1000s", s.field, strings.Join(definition.FieldNames(), ", "))
		case s.to-s.from > longestRange:
			return fault.TooLarge.Errorf("steps: %q would have %d steps, and the limit is %d", s.field, s.to-s.from, longestRange)
		}
	}
	return nil
}

// giveSteps declares the masks of the fields that steps names, and declares those fields anew.
func (c *Call) giveSteps() {
	for _, s := range c.Params.steps {
		field, lead := c.table.columns.ByName[s.field], c.batchShape[:1]
		if s.hasAxis {
			lead = c.work.Shape(lead, s.to-s.from)
		}
		c.giveField(field, lead)
		c.give(c.table.columns.StepMask(field), lead)
	}
}

// chooseSteps adds the fields that steps names to the next gather, and fills in their masks. Offset 0 is at origins.
func (c *Call) chooseSteps(origins []rows.Slot) error {
	for list := c.Params.steps; len(list) > 0; {
		alike := list.leadingAlike()
		if err := c.chooseAlike(alike, origins); err != nil {
			return err
		}
		list = list[len(alike):]
	}
	return nil
}

// chooseAlike is chooseSteps for fields with the same offsets, which share one walk.
func (c *Call) chooseAlike(list stepList, origins []rows.Slot) error {
	t, columns := c.table, c.table.columns
	isGiven := func(s fieldSteps) bool {
		field := columns.ByName[s.field]
		return c.wants(field) || c.Out.Has(columns.StepMask(field))
	}
	if !slices.ContainsFunc(list, isGiven) {
		return nil
	}
	around, err := t.links.Around(c.work, origins, list[0].from, list[0].to)
	if err != nil {
		return err
	}
	for _, s := range list {
		c.fillHeld(columns.StepMask(columns.ByName[s.field]), around.Slots)
	}
	if c.Params.padsWithEdge {
		around.RepeatEdges()
	}
	for _, s := range list {
		if err := c.chooseField(columns.ByName[s.field], around.Slots); err != nil {
			return err
		}
	}
	return nil
}
