package offline

import (
	"fmt"
	"slices"
	"strings"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// room decides, before anything is changed, whether a file's rows can go into a table without a loss or a wait
// that the user has not allowed.
type room struct {
	Import
	definition *schema.Table
	table      client.Description // zero unless it exists
	exists     bool

	overwrites bool     // whether some rows will make way
	notes      []string // for the user
}

// checkRows needs only the number of the file's rows.
func (r *room) checkRows(rows int) error {
	definition := r.definition
	size, left := r.table.Size, definition.Capacity-int(r.table.Size+r.table.Holes)
	switch r.overwrites = rows > left || definition.Frames != nil && size > 0; {
	case rows > left && definition.Sampler.Consumes():
		return fault.Conflict.Errorf("the file has %d rows, and the queue %q has room for %d", rows, r.Table, left)
	case rows > left && !r.Overwrite && definition.IsPool():
		return fault.Conflict.Errorf("the file has %d rows, and table %q has room for %d; allow overwrite to let evict %q choose among them",
			rows, r.Table, left, definition.Evict)
	case rows > left && !r.Overwrite:
		return fault.Conflict.Errorf("the file has %d rows, and table %q has room for %d; allow overwrite to drop the oldest", rows, r.Table, left)
	case definition.Frames != nil && size > 0 && !r.Overwrite:
		return fault.Conflict.Errorf("table %q shares frames, so the file may push out its %d rows before it is full; allow overwrite", r.Table, size)
	}
	return nil
}

// fit follows the check of the file. It may change the definition of a table that is yet to be made.
func (r *room) fit(rows *plan) error {
	for _, step := range []func(*plan) error{r.fitRings, r.fitAxes, r.checkHolds, r.fitGroups} {
		if err := step(rows); err != nil {
			return err
		}
	}
	return nil
}

// fitRings enlarges the rings of a new table that are too small for the file, and refuses those of one that exists.
func (r *room) fitRings(rows *plan) error {
	var raises []string
	for i, ring := range rows.rings {
		if ring.stored > *ring.Capacity {
			raises = append(raises, fmt.Sprintf("%s.capacity from %d to %d", r.definition.Frames.Key(i), *ring.Capacity, ring.enough()))
			r.definition.Frames[i].Capacity = new(ring.enough())
		}
	}
	if r.exists && raises != nil {
		return fault.Conflict.Errorf("table %q has too little room for the file's frames; raise %s, or allow overwrite to drop the oldest rows",
			r.Table, strings.Join(raises, " and "))
	}
	return nil
}

// fitAxes does the same for axes, unless the file's rows are allowed to push each other out.
func (r *room) fitAxes(rows *plan) error {
	for _, name := range r.definition.AxisNames() {
		axis, steps, used := r.definition.Ragged[name], rows.steps[name], int(r.table.Ragged[name].Used)
		switch {
		case used+steps <= *axis.Capacity:
		case !r.exists && rows.total <= r.definition.Capacity:
			r.notes = append(r.notes, fmt.Sprintf("ragged.%s.capacity was raised from %d to %d, to hold the file", name, *axis.Capacity, steps))
			r.definition.Ragged[name] = schema.Axis{Capacity: &steps, Max: axis.Max}
		case r.Overwrite && !r.definition.Sampler.Consumes():
			r.overwrites = true
		default:
			advice := ", or allow overwrite to drop the oldest rows"
			if r.definition.Sampler.Consumes() {
				advice = ""
			}
			return fault.Conflict.Errorf("the file has %d steps on the axis %q, and table %q has room for %d; raise ragged.%[2]s.capacity to %[5]d%s",
				steps, name, r.Table, *axis.Capacity-used, used+steps, advice)
		}
	}
	return nil
}

func (r *room) checkHolds(*plan) error {
	if !r.overwrites || !r.definition.Holds() || r.Timeout != 0 {
		return nil
	}
	holders := slices.DeleteFunc(r.definition.ConsumerNames(), func(name string) bool { return !*r.definition.Consumers[name].Hold })
	return fault.Conflict.Errorf("the file would overwrite rows of table %q, and an append waits until the consumers %q have finished those; "+
		"make more room, or keep them running and give a timeout", r.Table, holders)
}

// fitGroups sees to it that the file's groups can be opened. Where a consumer holds they all stay live, since it starts afresh.
func (r *room) fitGroups(rows *plan) error {
	gs, most, now := rows.groups, 0, client.Groups{}
	if gs == nil {
		return nil
	}
	if most = r.definition.MostOpen(); r.exists {
		now = *r.table.Groups
	}
	for _, g := range gs.order {
		if now.Below != nil && g.version < *now.Below {
			return fault.Conflict.Errorf("the file's group %d has the version %d, and table %q has expired those below %d", g.id, g.version, r.Table, *now.Below)
		}
	}
	if short := gs.short(); short > 0 {
		r.notes = append(r.notes, fmt.Sprintf("%d of the file's %d groups have fewer than %d rows, so they stay open until they time out or are sealed", short, len(gs.order), *gs.Min))
	}
	atOnce := gs.mostOpen()
	needed, left := atOnce, most-int(now.Open)
	if gs.MaxOpen != nil && r.definition.Holds() {
		needed, left = len(gs.order), most-int(now.Live)
	}
	switch gs.ahead = left; {
	case needed <= left:
	case !r.exists && gs.MaxOpen != nil:
		rows.unbounded, gs.ahead = true, r.definition.Capacity
	case atOnce > most:
		return fault.Conflict.Errorf("the file's rows need %d groups to be open at once, and table %q allows %d; raise groups.max_open", atOnce, r.Table, most)
	case r.Timeout == 0:
		return fault.Conflict.Errorf("the file would make %d more groups live, and groups.max_open of table %q leaves room for %d; "+
			"raise it, or keep the consumers running and give a timeout", needed, r.Table, max(left, 0))
	default:
		gs.ahead = 0 // to wait for room for many could keep a consumer waiting for one
	}
	if r.overwrites {
		gs.ahead = min(gs.ahead, max(1, r.definition.Capacity/gs.Size/4)) // so that a batch does not overwrite its own open groups
	}
	return nil
}
