//go:build linux && !race

package shm

func raceSent()     {}
func raceReceived() {}
