package buffer

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/late"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/internal/fault"
)

// This file says why rows are lacking, for the message of a wait. None of it scans the table.

// minimumGate returns the gate of min_size. Its refusals say if a side ring or a late field is why rows are lacking.
func (t *Table) minimumGate() limiter.Gate {
	if !t.storage.HasSideRings() && t.late == nil {
		return t.minimum
	}
	return explainedMinimum{t.minimum, t}
}

type explainedMinimum struct {
	*limiter.Minimum
	table *Table
}

func (m explainedMinimum) Admit(r limiter.Request) (lack string, err error) {
	if lack, err = m.Minimum.Admit(r); lack != "" && m.table.drawable.Len() < m.Need(r) {
		lack += m.table.lateShortage() + m.table.storage.Shortage()
	}
	return lack, err
}

// lateShortage returns a clause, after a semicolon, if late fields keep any row from being drawn.
func (t *Table) lateShortage() string {
	if t.late == nil || t.readiness.starts.Len() == t.drawable.Len() {
		return ""
	}
	n := t.readiness.starts.Len() - t.drawable.Len()
	return fmt.Sprintf("; %d more %s %s", n, agreeing(n, "lacks", "lack"), t.lackedFields(t.late.Lacking(), "or"))
}

// lackedFields names some late fields that rows lack. If no consumer is left that could set one, it says so,
// because the wait will then not end by itself.
func (t *Table) lackedFields(lacked late.Set, conjunction string) string {
	names := t.late.Names(lacked)
	text := fault.List(names, conjunction)
	for _, name := range names {
		if setters := t.finishedSetters(name); len(setters) > 0 {
			return fmt.Sprintf("%s (%s %s finished without setting %s: set it with update, or remove the rows)",
				text, agreeing(len(setters), "consumer", "consumers"), fault.List(setters, "and"), name)
		}
	}
	return text
}

// finishedSetters returns the quoted names of the consumers that get rows without a late field, and so could set it.
// It returns nil while any of them has rows to come, or has no lease and so may still be working on those it finished.
func (t *Table) finishedSetters(field string) (names []string) {
	for _, c := range t.consumers {
		if slices.Contains(c.Definition.Needs, field) {
			continue
		}
		if !c.Leases() || c.Unfinished() > 0 || isByGroup(c) && t.groups.Counts().Open > 0 {
			return nil
		}
		names = append(names, strconv.Quote(c.Name))
	}
	return names
}

// consumeLack says why a consumer has fewer units than a call needs.
func (t *Table) consumeLack(c *consumer.Consumer, need int) string {
	lack := fmt.Sprintf("consumer %q has %d of the %s needed", c.Name, c.Count(consumer.Available), counted(need, t.unitName(c)))
	if pending := t.pending(c); pending != "" {
		return lack + ": " + pending
	}
	return lack + ": more must be appended"
}

// pending says what keeps the units that are on their way from being available to a consumer. It is empty if there are none.
func (t *Table) pending(c *consumer.Consumer) string {
	clauses := t.pendingClauses(c)
	if t.groups != nil && t.groups.Counts().Open > 0 {
		clauses = append([]string{t.openClause()}, clauses...)
	}
	return strings.Join(clauses, "; ")
}

// pendingClauses describes the units that lack a field, and those that are leased.
func (t *Table) pendingClauses(c *consumer.Consumer) (clauses []string) {
	if n := c.Count(consumer.Lacking); n > 0 {
		subject := counted(n, t.unitName(c))
		if isByGroup(c) {
			subject = fmt.Sprintf("%d %s sealed and", n, agreeing(n, "is", "are"))
		}
		fields := t.lackedFields(t.lateSet(c.Definition.Needs)&t.late.Lacking(), "or")
		clauses = append(clauses, fmt.Sprintf("%s %s %s", subject, agreeing(n, "lacks", "lack"), fields))
	}
	if n := c.Count(consumer.Leased); n > 0 {
		clauses = append(clauses, fmt.Sprintf("%s %s leased", counted(n, t.unitName(c)), agreeing(n, "is", "are")))
	}
	return clauses
}

// openClause describes the open groups, of which there must be one.
func (t *Table) openClause() string {
	n := t.groups.Counts().Open
	return fmt.Sprintf("%s %s for %d s", counted(n, "group"), agreeing(n, "is open,", "are open, the oldest"), t.longestOpen()/time.Second)
}

// longestOpen returns for how long the oldest open group has been open, or 0.
func (t *Table) longestOpen() time.Duration {
	if t.groups.Counts().Open == 0 {
		return 0
	}
	_, opened := t.groups.Oldest()
	return t.home.Now() - opened
}

// unitName names what a consumer counts.
func (t *Table) unitName(c *consumer.Consumer) string {
	if isByGroup(c) {
		return "group"
	}
	return strings.TrimSuffix(t.definition.Unit(), "s")
}

func counted(n int, noun string) string { return fmt.Sprintf("%d %s", n, agreeing(n, noun, noun+"s")) }

func agreeing(n int, singular, plural string) string {
	if n == 1 {
		return singular
	}
	return plural
}
