package buffer

import (
	"slices"
	"sync"
	"time"
)

// maxStall is how long writers wait for a reader that takes nothing.
const maxStall = 500 * time.Millisecond

// pace slows writers to half the speed of a [Copier]'s reader, so that its backlog shrinks. A writer waits after its
// commit, with no lock, until the reader has taken twice what the writer added. Writers that wait together share the
// reader's progress evenly, so a small change does not queue behind a large one.
type pace struct {
	mu      sync.Mutex
	on      bool
	stall   *time.Timer // turns it off
	waiting []*debt
}

// debt is what one commit has added to a backlog.
type debt struct {
	bytes int
	paid  chan struct{}
}

// advance says that the reader has taken some bytes. It turns the pace on, until the reader stalls.
func (p *pace) advance(bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.on = true; p.stall == nil {
		p.stall = time.AfterFunc(maxStall, p.stop)
	} else {
		p.stall.Reset(maxStall)
	}
	share := bytes/2/max(1, len(p.waiting)) + 1
	p.waiting = slices.DeleteFunc(p.waiting, func(d *debt) bool {
		if d.bytes -= share; d.bytes <= 0 {
			close(d.paid)
		}
		return d.bytes <= 0
	})
}

// stop lets all writers go, until the next advance.
func (p *pace) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stall != nil {
		p.stall.Stop()
	}
	for _, d := range p.waiting {
		close(d.paid)
	}
	p.on, p.waiting = false, nil
}

// charge returns a channel that is closed once a commit's bytes are paid for, or nil if there is no need to wait.
func (p *pace) charge(bytes int) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.on || bytes == 0 {
		return nil
	}
	d := &debt{bytes: bytes, paid: make(chan struct{})}
	p.waiting = append(p.waiting, d)
	return d.paid
}

// chargeCopiers follows the commit of a change to a resource.
func (tx *Tx) chargeCopiers(r *resource) {
	for _, c := range r.copies {
		if paid := c.pace.charge(c.backlog.TakeGrowth()); paid != nil {
			tx.debts = append(tx.debts, paid)
		}
	}
}

// AwaitCopiers follows End. It waits if the transaction's changes came faster than a [Copier] can take them.
func (tx *Tx) AwaitCopiers() {
	for _, paid := range tx.debts {
		<-paid
	}
}
