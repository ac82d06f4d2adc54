package main

import (
	"encoding/csv"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
)

func parse(t *testing.T, line string) *options {
	o, err := parseOptions(strings.Fields(line))
	require.NoError(t, err, line)
	return o
}

func TestFlagsAsPeopleTypeThem(t *testing.T) {
	want := parse(t, "node7 -t am_bw -D zcopy -s 4096,4096 -n 1500000 -f -v")
	require.Equal(t, "node7", want.server)
	require.Equal(t, []int{4096, 4096}, want.Sizes)
	require.EqualValues(t, 1_500_000, want.Iterations)
	for _, line := range []string{
		"-t am_bw -D zcopy node7 -s 4k,4KiB -n 1.5e6 -fv",
		"-tAM_BW -DZcopy -s4096:2 -n1_500_000 -vf node7",
		"--test=am_bw --layout zcopy --size 4K:2 --iterations 1.5M --final --csv node7",
		"node7 -t am_bw -D zcopy -s 4096,4096 -n 01500000 -f -v -B -q -e -m host -A signal -T 1",
		"node7 -test am_bw -layout=zcopy -s 4096,4096 -n 1500000 -final -csv -e peer -enone -P 1",
	} {
		require.Equal(t, want, parse(t, line), line)
	}
}

func TestSpacesAroundValuesAreDropped(t *testing.T) {
	args := strings.Fields("-t am_bw -x shm -d memory -D zcopy -s 8,8 -p 1 -c 0,2-4 -E poll node7")
	want, err := parseOptions(args)
	require.NoError(t, err)
	require.Equal(t, []int{0, 2, 3, 4}, want.cpus)
	for i, arg := range args {
		if arg[0] != '-' {
			args[i] = " " + arg + "\r"
		}
	}
	got, err := parseOptions(args)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestEmptyHostDoesNotMakeAServer(t *testing.T) {
	for _, args := range [][]string{{"", "-t", "tag_lat"}, {"--listen", ""}} {
		_, err := parseOptions(args)
		require.ErrorContains(t, err, "name is empty")
	}
}

func TestListenMayNameThePort(t *testing.T) {
	p := start(t, "--listen 127.0.0.1:0")
	address := strings.TrimSuffix(p.await(t, "Waiting for connection on "), "...\n")
	succeed(t, address+" -t am_lat -x tcp -d lo -n 1 -w 0")
	require.Zero(t, p.finish().status)
}

func TestSizesThatLookLikeThousandsGetANote(t *testing.T) {
	for sizes, noted := range map[string]bool{"65,536": true, "16,48": false, "128:4": false, "8,4k": false} {
		o := perf("-l -x self -t put_bw -n 1 -w 0 -s " + sizes)
		require.Zero(t, o.status)
		require.Equal(t, noted, strings.Contains(o.stderr, "thousands"), sizes)
	}
}

func TestOnlyNoFlagsMeanTheTour(t *testing.T) {
	for line, tour := range map[string]bool{"": true, "--json": true, "--verify": true, "--server": false, "-c 0": false, "host": false} {
		require.Equal(t, tour, parse(t, line).tour, line)
	}
}

func TestUnderUCXsNameNoFlagsMeanAServer(t *testing.T) {
	for argv, serves := range map[string]bool{"/opt/bin/ucx_perftest": true, "uct_perf": false, "ucx_perftest host": false} {
		o, err := parseOptions(arguments(strings.Fields(argv)))
		require.NoError(t, err)
		require.Equal(t, serves, o.serves, argv)
	}
}

func TestBadCommandLinesNameTheirFault(t *testing.T) {
	for line, want := range map[string]string{
		"-t nope":                              `there is no test "nope": choose from am_lat`,
		"-s 1,000":                             "not thousands",
		"-n 1.000":                             "has a point",
		"-n -5":                                "not a whole number",
		"-n 1e99":                              "too large",
		"-s 8:1M":                              "use --sweep",
		"--sweep 1M:8":                         "the least size",
		"-p 70000":                             "a port is from",
		"-m rocm":                              "host and cuda",
		"-l -t tag_lat -x shm -m CUDA":         "cannot use GPU memory",
		"-K mlx5_0:1":                          "no MAD set-up",
		"-l -x self -t ucp_get -D iov":         "no layout iov",
		"-l -x self -t tag_bw -T 999":          "-T must be",
		"-c 3-1":                               "nor a range",
		"--sweep 8:8G":                         "at most",
		"--listen 127.0.0.1:0 -x nope":         `there is no transport "nope"`,
		"-l -t am_bw -x self --duration -1s":   "cannot be negative",
		"-l 127.0.0.1":                         "-l takes no server",
		"-l 8 16":                              "only one server",
		"-l -x self":                           "choose one with -t",
		"-l -t get":                            "choose one with -x",
		"-l -t get -x ugni_rdma":               `there is no transport "ugni_rdma"`,
		"-l -t get -x self -d nope":            "nope",
		"-l -t tag_bw -x shm --tag-offload":    "only rc_mlx5 offloads",
		"-l -t get -x self -D short":           "get has no layout short",
		"-l -t fadd -x self -s 16":             "4 or 8 bytes",
		"-l -t am_bw -x self -s 0":             "at least 1",
		"-l -t am_bw -x self -s 5g":            "at most",
		"-l -t am_bw -x self -W 128":           "-W must be",
		"-l -t am_bw -x self -R NaN":           "-R must be",
		"-l -t am_bw -x self -s 64,64 -i 32":   "does not fit the stride",
		"-l -t am_bw -x self -D zcopy -H 9":    "a header (-H) of 9 bytes",
		"-l -t am_bw -x self -D short -s 4":    "at least its header",
		"-l -t am_bw -x self -b /no/such/file": "/no/such/file: no such file",
	} {
		o := perf(line)
		require.NotZero(t, o.status, line)
		require.Contains(t, o.stderr, want, line)
		require.Empty(t, o.stdout, line)
	}
}

func TestPinningToAMissingCPUFails(t *testing.T) {
	require.Contains(t, start(t, "-l -t am_bw -x self -c 1023").finish().stderr, "CPU 1023 does not exist")
}

func TestHelpListsEveryTest(t *testing.T) {
	out := succeed(t, "-h")
	for _, test := range bench.Tests {
		require.Contains(t, out, test.Name)
	}
}

func TestBatchFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "small -t am_lat -s 8\nlärge -t put_bw -s 4096\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for _, text := range []string{
		clean, utf16, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
		strings.ReplaceAll(clean, " ", "\u00a0"),
		"# sizes\n\n  small\t-t AM_LAT   -s 8  # the least\n\t\nlärge -t put_bw -s 4k",
	} {
		jobs, err := expand(job{}, []string{writeFile(t, "tests", text)})
		require.NoError(t, err, text)
		var got []string
		for _, j := range jobs {
			got = append(got, fmt.Sprint(j.names, j.Test.Name, j.Sizes))
		}
		require.Equal(t, []string{"[small]am_lat[8]", "[lärge]put_bw[4096]"}, got, text)
	}
}

func TestBadBatchFilesNameTheLine(t *testing.T) {
	for text, want := range map[string]string{
		"a -s 8\n\n-t am_lat":   "line 3: the line must start with a name",
		"two words -t am_lat":   `line 1: "words" is not a flag`,
		"a -s 8\r\nb -s eight":  "line 2: invalid argument",
		"a -p 1":                "line 1: --port goes on the command line",
		"a -h":                  "line 1: -h goes on the command line",
		"a -Z":                  "line 1: unknown shorthand flag",
		"# \xe4\nl\xe4rge -s 8": "line 2 is in another encoding",
		"# nothing but this\n":  "it has no tests",
		"a\x00 \x00-\x00s\x008": "not text",
	} {
		_, err := expand(job{}, []string{writeFile(t, "tests", text)})
		require.ErrorContains(t, err, want)
	}
}

func TestBatchLinesThatOnlyUCXCanRunFailAlone(t *testing.T) {
	tests := writeFile(t, "tests", "gpu -t tag_lat -m rocm,host\nlist -t tag_lat -g 127.0.0.1\nplain -t tag_lat -D contig,contig")
	o := perf("-l -x self -n 1 -w 0 --json -b " + tests + " -b " + writeFile(t, "sizes", "small -s 8"))
	require.Equal(t, exitFailed, o.status)
	require.Regexp(t, "gpu/small: the kinds of memory are host and cuda\n.*list/small: there is no daemon\n$", o.stderr)
	results := records(t, o.stdout)
	require.Len(t, results, 1)
	require.Equal(t, []string{"plain", "small"}, results[0].Names)
}

func TestSweepRefusesABatchFilesSizes(t *testing.T) {
	require.Contains(t, perf("-l -x self --sweep 8:16 -b "+writeFile(t, "tests", "a -t am_lat -s 64")).stderr, "line 1: choose one of -s and --sweep")
}

func TestEachPercentileIsLabelledWithItsRank(t *testing.T) {
	const flags = "-l -x self -t am_lat -n 5 -w 0 -f "
	require.Contains(t, succeed(t, flags+"-v -R 99.99"), ",99.99_percentile_lat,")
	mixed := flags + "-b " + writeFile(t, "ranks", "a -R 50\nb -R 99")
	require.Regexp(t, `,percentile_lat,.*,percentile_rank\na,.*,50.0\nb,.*,99.0\n$`, succeed(t, mixed+" -v"))
	require.Regexp(t, `(?s)\| +%ile .*\na .*\(50.0%ile\)\nb .*\(99.0%ile\)\n$`, succeed(t, mixed))
}

func TestCSVMarksAModelHoweverItIsChosen(t *testing.T) {
	for _, flags := range []string{"-x rc_mlx5 -d sim", "-x rc_x -d SIM", "-d sim"} {
		require.Regexp(t, `,timing\n.*,model\n$`, succeed(t, "-l -t tag_lat -n 1 -w 0 -f -v "+flags), flags)
	}
}

func TestBatchFilesMultiplyIntoCSV(t *testing.T) {
	tests, sizes := writeFile(t, "tests", "=1+1 -t am_lat\na,\"b -t put_bw -n 7"), writeFile(t, "sizes", "8 -s 8\n16 -s 16")
	rows, err := csv.NewReader(strings.NewReader(succeed(t, "-l -x self -n 5 -v -b "+tests+" -b "+sizes))).ReadAll()
	require.NoError(t, err)
	require.Equal(t, "tests,sizes,iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr", strings.Join(rows[0], ","))
	var starts [][]string
	for _, row := range rows[1:] {
		starts = append(starts, row[:3])
	}
	require.Equal(t, [][]string{{"'=1+1", "8", "5"}, {"'=1+1", "16", "5"}, {`a,"b`, "8", "7"}, {`a,"b`, "16", "7"}}, starts)
}

func TestSweepChoosesLayoutsAndLeavesOutWhatDoesNotFit(t *testing.T) {
	var sizes []int
	var layouts []string
	for _, r := range records(t, succeed(t, "-l -x self -t am_bw -n 50 --json --sweep 2:20")) {
		sizes, layouts = append(sizes, r.Size), append(layouts, r.Layout)
		require.LessOrEqual(t, r.P50, r.P99)
		require.LessOrEqual(t, r.P99, r.P999)
	}
	require.Equal(t, []int{2, 4, 8, 16, 20}, sizes)
	require.Equal(t, []string{"bcopy", "bcopy", "short", "short", "short"}, layouts)

	o := perf("-l -x self -t fadd --duration 1ms --json --sweep 1:16")
	require.Zero(t, o.status)
	require.Len(t, records(t, o.stdout), 2)
	require.Contains(t, o.stderr, "left out 3 of its sizes")
}

func TestLongRunsReportEachSecond(t *testing.T) {
	p := start(t, "-l -x self -t put_bw -n 0")
	require.Len(t, strings.Fields(p.await(t, "[thread 0]")), 8)
}

func TestServerSaysWhyItCannotMeetItsClient(t *testing.T) {
	for _, c := range []struct{ server, client, want string }{
		{"-x self", "-x tcp -d lo", `it uses transport "tcp", not "self"`},
		{"", "-x rc_mlx5 -d sim", "run it with -l"},
	} {
		_, address := startServer(t, c.server)
		require.Contains(t, perf(address+" -t am_lat "+c.client).stderr, c.want)
	}
}
