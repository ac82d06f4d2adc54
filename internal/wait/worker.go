package wait

import "context"

// A Worker can be polled, and can sleep until polling is worthwhile.
type Worker interface {
	Progress() int
	Arm() bool
	Sleep(ctx context.Context) error
}

// Drive makes progress on w until done returns true, after which it does not call it
// again, or until ctx ends.
func (s *Spinner) Drive(ctx context.Context, w Worker, done func() bool) error {
	finished := done()
	worked := func() bool {
		events := w.Progress()
		finished = done()
		return finished || events > 0
	}
	for !finished {
		if err := ctx.Err(); err != nil {
			return err
		}
		if worked() || s.Spin(worked) || !w.Arm() {
			continue
		}
		err := w.Sleep(ctx)
		finished = done()
		if err != nil && !finished {
			return err
		}
	}
	return nil
}
