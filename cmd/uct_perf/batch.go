package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxBatchFile = 1 << 20
	maxJobs      = 100_000
)

// A batchLine names a test and sets some of its flags.
type batchLine struct {
	number int
	name   string
	args   []string
}

// expand returns base as each combination of one line from every file changes it.
func expand(base job, files []string) ([]job, error) {
	jobs := []job{base}
	for _, file := range files {
		lines, err := readBatch(file)
		if err != nil {
			return nil, fmt.Errorf("batch file %s: %w", file, err)
		}
		if n := len(jobs) * len(lines); n > maxJobs {
			return nil, fmt.Errorf("the batch files make %d tests, but the limit is %d", n, maxJobs)
		}
		var next []job
		for _, parent := range jobs {
			for _, line := range lines {
				j, err := line.apply(parent)
				if err != nil {
					return nil, fmt.Errorf("batch file %s: line %d: %w", file, line.number, err)
				}
				next = append(next, j)
			}
		}
		jobs = next
	}
	return jobs, nil
}

func (l batchLine) apply(j job) (job, error) {
	if strings.HasPrefix(l.name, "-") {
		return j, fmt.Errorf("the line must start with a name for its test, not with %s", l.name)
	}
	f := j.flags()
	if err := f.Parse(l.args); err != nil {
		return j, err
	}
	if f.NArg() > 0 {
		return j, fmt.Errorf("%q is not a flag: only the first word of a line is its name", f.Arg(0))
	}
	j.names = append(slices.Clip(j.names), l.name)
	return j, nil
}

func readBatch(path string) (lines []batchLine, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxBatchFile+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxBatchFile:
		return nil, fmt.Errorf("it is longer than %d bytes", maxBatchFile)
	case slices.Contains(text, 0):
		return nil, errors.New("it is not text: save it as UTF-8")
	}
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		words := strings.Fields(line)
		if comment := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' }); comment >= 0 {
			words = words[:comment]
		}
		if len(words) > 0 {
			lines = append(lines, batchLine{i + 1, words[0], words[1:]})
		}
	}
	if len(lines) == 0 {
		return nil, errors.New("it has no tests")
	}
	return lines, nil
}
