package ucp

// WorkersOf counts the workers that carry some connections.
func WorkersOf(conns []*Conn) int {
	shards := map[*shard]bool{}
	for _, c := range conns {
		shards[c.shard] = true
	}
	return len(shards)
}
