package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
)

// quantity is a decimal number, with an exponent or a unit.
var quantity = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?(?:e[0-9]+)?) ?(?:([kmg])(?:i?b)?|b)?$`)

// parseQuantity reads 4096, 4k, 4KiB, 1e6 or 1_000. k is worth kilo.
func parseQuantity(text string, kilo float64) (uint64, error) {
	parts := quantity.FindStringSubmatch(strings.ToLower(strings.ReplaceAll(strings.TrimSpace(text), "_", "")))
	if parts == nil {
		return 0, fmt.Errorf("%q is not a whole number such as 4096, 4k or 1e6", text)
	}
	if strings.Contains(parts[1], ".") && !strings.Contains(parts[1], "e") && parts[2] == "" {
		return 0, fmt.Errorf("%q has a point: write a whole number, without separators", text)
	}
	v, err := strconv.ParseFloat(parts[1], 64)
	if parts[2] != "" {
		v *= math.Pow(kilo, float64(1+strings.Index("kmg", parts[2])))
	}
	whole := math.Round(v)
	switch {
	case err != nil || v > 1<<53:
		return 0, fmt.Errorf("%q is too large", text)
	case math.Abs(v-whole) > 1e-6:
		return 0, fmt.Errorf("%q is not a whole number", text)
	}
	return uint64(whole), nil
}

func parseCount(text string) (uint64, error) { return parseQuantity(text, 1000) }

func parseInt(text string) (int, error) {
	n, err := parseCount(text)
	return int(n), err
}

func parseBytes(text string) (int, error) {
	n, err := parseQuantity(text, 1024)
	return int(n), err
}

// parseSizes reads a list of sizes, or SIZE:COUNT.
func parseSizes(text string) ([]int, error) {
	sizeText, countText, repeated := strings.Cut(text, ":")
	if !repeated {
		return parsePieces(text)
	}
	size, sizeErr := parseBytes(sizeText)
	count, countErr := parseInt(countText)
	if err := errors.Join(sizeErr, countErr); err != nil {
		return nil, err
	}
	if count > bench.MaxPieces {
		return nil, fmt.Errorf("SIZE:COUNT makes a message of at most %d pieces; for a range of sizes use --sweep", bench.MaxPieces)
	}
	return slices.Repeat([]int{size}, count), nil
}

func parsePieces(text string) (sizes []int, err error) {
	for item := range strings.SplitSeq(text, ",") {
		if len(item) > 1 && item[0] == '0' && item != text {
			return nil, errors.New("commas separate the pieces of a message, not thousands")
		}
		size, err := parseBytes(item)
		if err != nil {
			return nil, err
		}
		sizes = append(sizes, size)
	}
	return sizes, nil
}

// looksLikeThousands reports whether sizes may have been meant as one, as in 65,536.
func looksLikeThousands(sizes []int) bool {
	differs := func(size int) bool { return size != sizes[0] }
	return len(sizes) > 1 && slices.Max(sizes) < 1000 && slices.Min(sizes[1:]) >= 100 && slices.ContainsFunc(sizes, differs)
}

// parseCPUs reads a list as taskset does: 0,2,4-7.
func parseCPUs(text string) (cpus []int, err error) {
	for item := range strings.SplitSeq(text, ",") {
		firstText, lastText, isRange := strings.Cut(item, "-")
		if !isRange {
			lastText = firstText
		}
		first, firstErr := strconv.ParseUint(strings.TrimSpace(firstText), 10, 16)
		last, lastErr := strconv.ParseUint(strings.TrimSpace(lastText), 10, 16)
		if firstErr != nil || lastErr != nil || last < first {
			return nil, fmt.Errorf("%q is neither a CPU's number nor a range such as 0-3", item)
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, int(cpu))
		}
	}
	return cpus, nil
}

func parseName(text string) (string, error) { return strings.TrimSpace(text), nil }

// parseHost refuses the empty name that an unset shell variable leaves, which would
// otherwise make a server on every address.
func parseHost(text string) (string, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return "", errors.New("the host's name is empty")
	}
	return text, nil
}

// parseSweep reads MIN:MAX, and returns MIN, its doublings and MAX.
func parseSweep(text string) (sizes []int, err error) {
	leastText, mostText, ok := strings.Cut(text, ":")
	if !ok {
		return nil, errors.New("give the least and the greatest size, such as 8:1M")
	}
	least, leastErr := parseBytes(leastText)
	most, mostErr := parseBytes(mostText)
	if err := errors.Join(leastErr, mostErr); err != nil {
		return nil, err
	}
	switch {
	case least < 1 || most < least:
		return nil, errors.New("the least size must be from 1 to the greatest")
	case most > bench.MaxSize:
		return nil, fmt.Errorf("a message may have at most %d bytes", bench.MaxSize)
	}
	for size := least; size < most; size *= 2 {
		sizes = append(sizes, size)
	}
	return append(sizes, most), nil
}

func parseLayout(text string) (bench.Layout, error) {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	switch text {
	case "contig", "contig,contig":
		return bench.Auto, nil
	case "iov":
		return bench.SendIOV, nil
	}
	return oneOf(bench.Short, bench.ShortIOV, bench.Bcopy, bench.Zcopy, bench.SendIOV, bench.RecvIOV, bench.BothIOV)(text)
}

// parseMemory reads one kind of memory for both sides, or one for each.
func parseMemory(text string) (kinds [2]bench.Memory, err error) {
	first, second, both := strings.Cut(text, ",")
	if !both {
		second = first
	}
	for i, name := range [...]string{first, second} {
		kind, err := oneOf("host", bench.CUDA)(name)
		if err != nil {
			return kinds, absentError("the kinds of memory are host and cuda")
		}
		if kind == bench.CUDA {
			kinds[i] = kind
		}
	}
	return kinds, nil
}

func parsePort(text string) (int, error) {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return 0, errors.New("a port is from 0 to 65535")
	}
	return int(port), nil
}

// oneOf returns a parser of the given words, in any case.
func oneOf[S ~string](words ...S) func(string) (S, error) {
	return func(text string) (S, error) {
		if word := S(strings.ToLower(strings.TrimSpace(text))); slices.Contains(words, word) {
			return word, nil
		}
		return "", fmt.Errorf("choose from %s", words)
	}
}

// into returns a flag's action: to store what parse makes of its value.
func into[T any](dst *T, parse func(string) (T, error)) func(string) error {
	return func(text string) (err error) {
		*dst, err = parse(text)
		return err
	}
}

// checking returns the action of a flag that has no effect here.
func checking[T any](parse func(string) (T, error)) func(string) error { return into(new(T), parse) }
