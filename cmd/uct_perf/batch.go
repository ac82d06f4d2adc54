package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/pflag"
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
	// The other flags are parsed too, so that the error can say where they belong.
	others := new(options).commandFlags()
	f.AddFlagSet(others)
	err := parseFlags(f, l.args)
	others.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			err = fmt.Errorf("--%s goes on the command line, since it holds for all tests", flag.Name)
		}
	})
	switch absent, isAbsent := errors.AsType[absentError](err); {
	case isAbsent: // UCX's own files mix such lines with others
		j.absent = absent
	case errors.Is(err, pflag.ErrHelp):
		return j, errors.New("-h goes on the command line")
	case err != nil:
		return j, err
	case f.NArg() > 0:
		return j, fmt.Errorf("%q is not a flag: only the first word of a line is its name", f.Arg(0))
	case j.sweep != nil && f.Changed("size"):
		return j, errSizeInSweep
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
		// The decoder has put this in place of what it could not read.
		if strings.ContainsRune(strings.Join(words, ""), utf8.RuneError) {
			return nil, fmt.Errorf("line %d is in another encoding: save the file as UTF-8", i+1)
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
