package wait

import "context"

// A Worker can be polled, and can sleep until polling is worthwhile.
type Worker interface {
	Progress() int
	Arm() bool
	Sleep(ctx context.Context) error
}

// Drive makes progress on w until done returns true or ctx ends.
func (s *Spinner) Drive(ctx context.Context, w Worker, done func() bool) error {
	worked := func() bool { return w.Progress() > 0 || done() }
	for !done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if worked() || s.Spin(worked) || !w.Arm() {
			continue
		}
		if err := w.Sleep(ctx); err != nil && !done() {
			return err
		}
	}
	return nil
}
