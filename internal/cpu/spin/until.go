package spin

import "context"

// A Worker can be polled, and can sleep until polling is worthwhile.
type Worker interface {
	Progress() int
	Arm() bool
	Sleep(ctx context.Context) error
}

// Until drives w until done returns true or ctx ends.
func (p *Policy) Until(ctx context.Context, w Worker, done func() bool) error {
	for idle := p.Begin(); !done(); {
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case w.Progress() > 0:
			idle.Worked()
		case idle.Again():
		case idle.Patient():
			idle.Yield()
		case w.Arm():
			if err := w.Sleep(ctx); err != nil && !done() {
				return err
			}
			idle.Woke()
		}
	}
	return nil
}
