//go:build !race

package mem

// CopyStreaming is what HandOver does only on some processors.
var CopyStreaming = copyStreaming

// LineSize is the unit that it streams.
const LineSize = lineSize
