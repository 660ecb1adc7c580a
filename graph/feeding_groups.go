package graph

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
)

// This file has what a record needs in a table with groups. A client that is told of a stale epoch or version starts
// its rollout again, but nobody can tell a producer, and trying again would never help. So its rows are refused and counted.

func (p *Program) addGrouped(en *entry) {
	if !slices.Contains(p.grouped, en) {
		p.writes.Groups, p.grouped = true, append(p.grouped, en)
	}
}

// acceptRecordEpoch notes where a record's groups came from: EPOCH.TIMELINE, or a graph's list of NAME=EPOCH.TIMELINE.
// Groups of another epoch are unknown. A record that names groups must say, since it may be older than its table.
func (r *run) acceptRecordEpoch(given string) error {
	p := r.program
	r.origins = r.origins[:0]
	unsaid := slices.Clone(p.namesGroups)
	if p.isAppend && buffer.Batch(r.registers).Has(buffer.GroupColumn) {
		unsaid = slices.Clone(p.grouped)
	}
	for item := range strings.FieldsFuncSeq(given, func(c rune) bool { return c == ',' }) {
		name, epoch, isNamed := strings.Cut(item, "=")
		if !isNamed && len(p.grouped) > 1 {
			return fault.Invalid.Errorf("header epoch is %.200q, want NAME=EPOCH.TIMELINE, since %s writes to several tables with groups", given, p.label)
		}
		if !isNamed {
			name, epoch = p.grouped[0].name, item
		}
		unsaid = slices.DeleteFunc(unsaid, func(en *entry) bool { return en.name == name })
		for _, en := range p.grouped {
			if en.name != name {
				continue
			}
			if err := r.acceptEpoch(en, epoch); errors.Is(err, fault.Conflict) {
				r.origins = append(r.origins, origin{en.resource, buffer.NoTimeline})
			} else if err != nil {
				return fmt.Errorf("header epoch: %w", err)
			}
		}
	}
	if len(unsaid) > 0 {
		return fault.Invalid.Errorf("the record names groups of %s, and no header epoch says whose they are; send the Replayring-Timeline that came with them",
			unsaid[0].resource.Label())
	}
	return nil
}

// appendGrouped runs a table's append. The version, unless empty, is for the groups that rows with no _group open.
func (r *run) appendGrouped(version string) (err error) {
	p, in := r.program, buffer.Batch(r.registers)
	var params map[string]string
	if version != "" && !in.Has(buffer.GroupColumn) {
		params = map[string]string{"version": version}
	}
	if err := r.parseParams(params); err != nil {
		return fmt.Errorf("header %w", err)
	}
	if err = r.runSteps(p.steps); !errors.Is(err, fault.Aborted) {
		return err
	}
	if version == "" { // more likely a mistake than a late rollout, so it deserves a dead letter
		return fmt.Errorf("%w; the record has no header version, so that is 0", err)
	}
	// The version has expired, and the append has changed nothing. Give its rows a group that there is not.
	t := p.of.resource.(*buffer.Table)
	if in[buffer.GroupColumn], err = r.integers(r.work.Shape(nil, t.Rows(in[:len(t.Columns())])), -1); err != nil {
		return err
	}
	r.params = p.params.Defaults
	return r.runSteps(p.steps)
}
