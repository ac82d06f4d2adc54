package main

import "testing"

func TestBetweenHostsWithOnlyLinkLocalAddresses(t *testing.T) {
	spread := job("none")
	spread.Hosts, spread.LinkLocal = 2, true
	out, err := spread.Mpiexec(t)
	requireAllChecked(t, "[shm tcp]", out, err)
}
