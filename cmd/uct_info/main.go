// Uct_info lists gouct's transports, their devices and their limits, and says
// why any of them cannot be used on this machine.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

const usage = `Lists gouct's transports, devices, limits and GPUs, and why any is unusable.

Usage: uct_info [-x TRANSPORT] [--json]

`

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "uct_info:", err)
		os.Exit(1)
	}
}

func run(args []string, stdout io.Writer) error {
	flags := pflag.NewFlagSet("uct_info", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	asJSON := flags.Bool("json", false, "print JSON")
	only := flags.StringP("transport", "x", "", "list only the transport of this `name`")
	flags.BoolP("devices", "d", false, "list the devices, as ucx_info -d does; this is the default")
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		_, err := io.WriteString(stdout, usage+flags.FlagUsages())
		return err
	case err != nil:
		return fmt.Errorf("%w\nRun uct_info -h for the flags", err)
	case flags.NArg() > 0:
		return fmt.Errorf("%q is not a flag: to choose a transport, use -x", flags.Arg(0))
	}
	chosen := catalog.All()
	if *only != "" {
		transport, err := catalog.Find(*only)
		if err != nil {
			return err
		}
		chosen = []uct.Transport{transport}
	}
	found := survey(chosen)
	if *only == "" {
		found.GPUs = surveyGPUs()
	}
	if *asJSON {
		out := json.NewEncoder(stdout)
		out.SetIndent("", "  ")
		return out.Encode(found)
	}
	_, err := io.WriteString(stdout, found.String())
	return err
}
