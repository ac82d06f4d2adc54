package ucs

// A Completion counts unfinished operations and keeps the first error among
// them. One may cover any number of operations of one worker. The zero value
// is ready to use; reuse it, and operations allocate nothing.
//
// There are two ways to learn that the operations have finished, and both work
// whether they finish at once or later: check Pending, or set Done.
type Completion struct {
	// Done, if set, is called with Err each time the last pending operation
	// ends. It is never called from inside the call that posts an operation.
	Done func(err error)

	pending int
	err     error
}

// Pending returns the number of operations that have not finished.
func (c *Completion) Pending() int { return c.pending }

// Err returns the first error since the last Reset.
func (c *Completion) Err() error { return c.err }

// Reset forgets the error.
func (c *Completion) Reset() { c.err = nil }

// Begin adds one pending operation. Transports call it for each operation that
// they accept; a user may call it to hold Done back while posting a group. It
// does nothing to a nil Completion.
func (c *Completion) Begin() {
	if c != nil {
		c.pending++
	}
}

// End finishes the operation of one Begin. It does nothing to a nil Completion.
func (c *Completion) End(err error) {
	if c == nil {
		return
	}
	if err != nil && c.err == nil {
		c.err = err
	}
	c.pending--
	if c.pending == 0 && c.Done != nil {
		c.Done(c.err)
	}
}
