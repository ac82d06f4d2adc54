//go:build !race

package ucp

func raceRelease() {}
func raceAcquire() {}
