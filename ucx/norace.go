//go:build !race

package ucx

const raceDetector = false
