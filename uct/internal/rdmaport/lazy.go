package rdmaport

import "sync"

// Lazy is an object of a device that is made when it is first needed. Unlike
// sync.OnceValues, it tries again after a failure.
type Lazy[T any] struct {
	mu    sync.Mutex
	value *T
}

// Get returns the object, which create makes if there is none. create returns nil with an error.
func (l *Lazy[T]) Get(create func() (*T, error)) (_ *T, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.value == nil {
		l.value, err = create()
	}
	return l.value, err
}
