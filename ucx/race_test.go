//go:build race

package ucx

// raceDetector makes sync.Pool drop what it is given.
const raceDetector = true
