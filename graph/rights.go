package graph

import (
	"strings"

	"github.com/replayring/replayring/internal/access"
)

// need is a right that a program needs, whether or not a run reaches the op that asks for it.
// Update and assign give old values, which is safe because every role that may change a thing may also read it.
type need struct {
	right access.Right
	kind  Kind
	name  string
}

func (n need) check(grant *access.Grant) error { return grant.Check(n.right, string(n.kind), n.name) }

// require notes what a graph's node needs. It comes before the thing is looked up, so that
// an error does not reveal whether something exists that the graph's author may not see.
func (c *compiler) require(kind Kind, name string, right access.Right) {
	n := need{right, kind, name}
	if !c.needed[n] {
		c.needed[n], c.program.needs = true, append(c.program.needs, n)
	}
	c.check(n.check(c.entry.author))
}

// Permit returns fault.Forbidden unless a token has the rights of all the program's ops. Run checks that too,
// and also what depends on the request; this is for refusing one before its body is decoded.
func (p *Program) Permit(grant *access.Grant) error {
	if grant == nil {
		return nil
	}
	for _, n := range p.needs {
		if err := n.check(grant); err != nil {
			return err
		}
	}
	return nil
}

// Permit returns fault.Forbidden unless a token has a right to a thing, which need not exist.
// A graph is within the reach of the tokens that may run it, and a mix within that of those which reach all its tables.
func (e *Engine) Permit(grant *access.Grant, right access.Right, kind Kind, name string) error {
	if kind != Graph {
		for one := range strings.SplitSeq(name, ",") {
			if err := grant.Check(right, string(kind), one); err != nil {
				return err
			}
		}
		return nil
	}
	if !grant.Has(right) {
		return grant.Lacks(right, "manage a graph")
	}
	if en, err := e.catalog.find(kind, name); err == nil {
		return en.programs["run"].Permit(grant)
	}
	return nil
}

// checkDraws refuses a reader's sample that would change its table. It needs the run's locks, since
// a table can be given a rate limit at any time. A reader has no other op that locks for writing.
func (r *run) checkDraws() error {
	if r.grant.Has(access.Change) || !r.grant.Has(access.Read) || !r.tx.MayChange() {
		return nil
	}
	return r.grant.Lacks(access.Change, "sample with an update, from a queue or under a rate limit, as this "+r.program.target+" does,")
}
