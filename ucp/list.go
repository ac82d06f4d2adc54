package ucp

// A list is a doubly linked list whose places are embedded in its members, so that
// joining it allocates nothing. The zero value is empty.
type list[T any] struct {
	first, last *place[T]
	length      int
}

// A place is one member's links in one list.
type place[T any] struct {
	member     *T // nil outside the list
	prev, next *place[T]
}

func (l *list[T]) push(p *place[T], member *T) {
	p.member, p.prev, p.next = member, l.last, nil
	if l.last == nil {
		l.first = p
	} else {
		l.last.next = p
	}
	l.last = p
	l.length++
}

// remove reports whether the place was in the list.
func (l *list[T]) remove(p *place[T]) bool {
	if p.member == nil {
		return false
	}
	if p.prev == nil {
		l.first = p.next
	} else {
		p.prev.next = p.next
	}
	if p.next == nil {
		l.last = p.prev
	} else {
		p.next.prev = p.prev
	}
	*p = place[T]{}
	l.length--
	return true
}

// front returns the oldest member, or nil.
func (l *list[T]) front() *T {
	if l.first == nil {
		return nil
	}
	return l.first.member
}

// pop removes and returns the oldest member, or returns nil.
func (l *list[T]) pop() *T {
	member := l.front()
	if member != nil {
		l.remove(l.first)
	}
	return member
}
