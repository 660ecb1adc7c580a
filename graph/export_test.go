package graph

// WithoutLocking makes each node of the existing graphs a transaction of its own, and calls betweenNodes after each.
func WithoutLocking(e *Engine, betweenNodes func()) {
	for _, en := range e.catalog.byName[Graph] {
		for i, s := range en.programs["run"].steps {
			en.programs["run"].steps[i].run = func(r *run) error {
				if err := s.run(r); err != nil {
					return err
				}
				return r.commitAndUnlock(betweenNodes)
			}
		}
	}
}

func (r *run) commitAndUnlock(meanwhile func()) (err error) {
	for i := range r.registers {
		if r.registers[i].Span, err = r.tx.Detach(r.registers[i].Span); err != nil {
			return err
		}
	}
	if err := r.commit(false); err != nil {
		return err
	}
	r.tx.End()
	meanwhile()
	return r.tx.Begin(r.locks)
}

// Waiting returns the number of requests that are waiting.
func Waiting(e *Engine) int { return int(e.waiters.Load()) }
