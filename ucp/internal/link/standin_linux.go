package link

import "github.com/gouct/gouct/internal/netio/local"

// A standIn is the link over a local.StandIn. It carries a handshake and nothing else.
type standIn struct {
	Socket
	conn *local.StandIn
}

func (s *standIn) Readable() bool { return len(s.conn.Unread) > 0 || s.Socket.Readable() }

func (s *standIn) Read(p []byte) (int, error) {
	if len(s.conn.Unread) == 0 {
		return s.Socket.Read(p)
	}
	n := copy(p, s.conn.Unread)
	s.conn.Unread = s.conn.Unread[n:]
	return n, nil
}

func (s *standIn) Write(head, body []byte) error {
	if len(s.conn.Prefix) > 0 {
		head, s.conn.Prefix = append(s.conn.Prefix, head...), nil
	}
	return s.Socket.Write(head, body)
}

func (s *standIn) Sleep(d Direction, try func() bool) {
	if d == In && s.conn.Await != nil && s.conn.Await(try) {
		return
	}
	s.Socket.Sleep(d, try)
}

func (s *standIn) Close(bool) error { return s.conn.Close() }
