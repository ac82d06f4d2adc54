package core

// A requestList is a queue from which any request can leave.
type requestList struct{ head, tail *Request }

// A queuePlace is a request's place in one.
type queuePlace struct {
	list       *requestList
	prev, next *Request
}

func (l *requestList) push(r *Request) {
	r.queue.list, r.queue.prev = l, l.tail
	if l.tail != nil {
		l.tail.queue.next = r
	} else {
		l.head = r
	}
	l.tail = r
}

func (l *requestList) abort(err error) {
	for l.head != nil {
		l.head.abort(err)
	}
}

func (r *Request) unlist() {
	l := r.queue.list
	if l == nil {
		return
	}
	if r.queue.prev != nil {
		r.queue.prev.queue.next = r.queue.next
	} else {
		l.head = r.queue.next
	}
	if r.queue.next != nil {
		r.queue.next.queue.prev = r.queue.prev
	} else {
		l.tail = r.queue.prev
	}
	r.queue = queuePlace{}
}
