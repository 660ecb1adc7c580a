package graph

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
)

func newEpoch() string { return fmt.Sprintf("%016x", rand.Uint64()) }

// firstGraphEpoch is the epoch of a graph that was stored without one.
const firstGraphEpoch = "0000000000000000"

// epochPrefix starts the parameter that gives a graph the epoch of one of its tables or variables.
const epochPrefix = "epoch."

// origin is the timeline on which a request got its ids or its version of a table or variable.
type origin struct {
	resource buffer.Resource
	timeline buffer.Timeline
}

// checkEpoch checks an EPOCH or an EPOCH.TIMELINE against a thing's epoch, and returns the timeline if there is one.
func checkEpoch(label, epoch, given string) (_ buffer.Timeline, hasTimeline bool, err error) {
	bare, text, hasTimeline := strings.Cut(given, ".")
	if bare != epoch {
		return 0, false, fault.Conflict.Errorf("%s has the epoch %s, not %.40q: it has been made anew or restored, and earlier ids and versions mean nothing; "+
			"to name its present ones, open it again",
			label, epoch, bare)
	}
	if !hasTimeline {
		return 0, false, nil
	}
	text, _, _ = strings.Cut(text, ".") // ids outlast alters, so their count is no condition
	timeline, err := strconv.ParseUint(text, 16, 64)
	if err != nil {
		return 0, false, fault.Invalid.Errorf("%s: the timeline is %.40q, want up to 16 hexadecimal digits", label, text)
	}
	return buffer.Timeline(timeline), true, nil
}

// CheckEpoch fails with fault.Conflict unless an EPOCH or an EPOCH.TIMELINE is that of the described thing.
func (d Description) CheckEpoch(given string) error {
	_, _, err := checkEpoch(d.label, d.Epoch, given)
	return err
}

// acceptEpoch checks the epoch that a request gives for a table or variable, and notes its timeline.
func (r *run) acceptEpoch(en *entry, given string) error {
	if given == en.epoch {
		return nil
	}
	timeline, hasTimeline, err := checkEpoch(en.resource.Label(), en.epoch, given)
	if hasTimeline {
		r.origins = append(r.origins, origin{en.resource, timeline})
	}
	return err
}

// acceptNamedEpoch takes a graph's parameter epoch.NAME. If a table and a variable share the name, it means the table.
func (r *run) acceptNamedEpoch(name, given string) error {
	var named *entry
	for _, en := range r.program.of.uses {
		if en.name == name && (named == nil || en.kind == Table) {
			named = en
		}
	}
	if named == nil {
		return fault.Invalid.Errorf("the parameter %.140q names no table or variable that %s uses", epochPrefix+name, r.program.label)
	}
	return r.acceptEpoch(named, given)
}

// forgetRestored makes a request's ids and versions match nothing in what has been restored since it asked for a program.
func (r *run) forgetRestored(asked *Program) {
	before := append([]*entry{asked.of}, asked.of.uses...)
	for _, en := range append([]*entry{r.program.of}, r.program.of.uses...) {
		if en.resource != nil && !slices.ContainsFunc(before, func(old *entry) bool { return old.epoch == en.epoch }) {
			r.origins = append(r.origins, origin{en.resource, buffer.NoTimeline})
		}
	}
}

// timelineOf returns the timeline that the request gave for a resource, or nil.
func (r *run) timelineOf(resource buffer.Resource) *buffer.Timeline {
	for i := range r.origins {
		if r.origins[i].resource == resource {
			return &r.origins[i].timeline
		}
	}
	return nil
}

// lostFrom returns the id or version from which on those of the request were lost in a rewind, or buffer.NoEnd.
// It needs the run's locks.
func (r *run) lostFrom(resource buffer.Resource) int64 {
	if timeline := r.timelineOf(resource); timeline != nil {
		return r.tx.EndOf(resource, *timeline)
	}
	return buffer.NoEnd
}

// lostIDs returns the [buffer.Call.Lost] of ids that all came from the request.
func (r *run) lostIDs(t *buffer.Table) func(id int64) bool {
	end := r.lostFrom(t)
	if end == buffer.NoEnd {
		return nil
	}
	return func(id int64) bool { return id >= end }
}

// Epoch returns the epoch of the table or variable, or "" for a graph.
func (p *Program) Epoch() string {
	if p.of.resource == nil {
		return ""
	}
	return p.of.epoch
}

// Timeline returns the EPOCH.TIMELINE of the table or variable. For a graph it returns NAME=EPOCH.TIMELINE for each of its
// tables, separated by commas. It holds for the ids and versions of every run that has committed before the call.
func (p *Program) Timeline() string {
	if p.of.resource != nil {
		return p.of.resource.Timeline()
	}
	list := p.timelines.Load()
	if list == nil || !list.isCurrent() {
		list = listTimelines(p.of.uses)
		p.timelines.Store(list)
	}
	return list.text
}

// timelineList is a graph's Timeline, which is kept because it seldom changes.
type timelineList struct {
	tables    []*entry
	timelines []string
	text      string
}

func listTimelines(uses []*entry) *timelineList {
	l := &timelineList{tables: slices.DeleteFunc(slices.Clone(uses), func(en *entry) bool { return en.kind != Table })}
	slices.SortFunc(l.tables, func(a, b *entry) int { return cmp.Compare(a.name, b.name) })
	var items []string
	for _, en := range l.tables {
		timeline := en.resource.Timeline()
		l.timelines, items = append(l.timelines, timeline), append(items, en.name+"="+timeline)
	}
	l.text = strings.Join(items, ",")
	return l
}

func (l *timelineList) isCurrent() bool {
	return slices.EqualFunc(l.tables, l.timelines, func(en *entry, timeline string) bool { return en.resource.Timeline() == timeline })
}
