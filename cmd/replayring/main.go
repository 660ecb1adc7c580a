// Replayring is a replay buffer for reinforcement learning that runs as a service.
package main

import (
	"os"

	"github.com/alecthomas/kong"
)

type commands struct {
	Serve      serveCommand      `cmd:"" help:"Run the server."`
	Check      checkCommand      `cmd:"" help:"Check a configuration file, and show the memory that it needs."`
	Tables     tablesCommand     `cmd:"" help:"List a server's tables."`
	Describe   describeCommand   `cmd:"" help:"Show the definition and figures of a table, variable, graph or source."`
	Sample     sampleCommand     `cmd:"" help:"Draw rows from a table and print them."`
	Copy       copyCommand       `cmd:"" help:"Copy a table, with any changes to its definition."`
	Alter      alterCommand      `cmd:"" help:"Change a table's capacity, fields or sampler while it is in use."`
	Expire     expireCommand     `cmd:"" help:"Drop a table's groups whose version is too old."`
	Export     exportCommand     `cmd:"" help:"Write a table to a safetensors, .npz or Parquet file."`
	Import     importCommand     `cmd:"" help:"Append a safetensors, .npz, Parquet or HDF5 file, or a Minari or LeRobot dataset, to a table."`
	Checkpoint checkpointCommand `cmd:"" help:"Save tables and variables in a file, as they are at one moment."`
	Restore    restoreCommand    `cmd:"" help:"Put back what a checkpoint holds."`
	Snapshot   snapshotCommand   `cmd:"" help:"Have a server with --data-dir take a snapshot now."`
	Rewind     rewindCommand     `cmd:"" help:"Have a Kafka source read again from an offset or a time."`
	Bench      benchCommand      `cmd:"" help:"Measure a server under load, on a table of its own."`
	Version    versionCommand    `cmd:"" help:"Show this program's version."`
}

func newParser(cli *commands) *kong.Kong {
	return kong.Must(cli,
		kong.Name("replayring"),
		kong.Description("A replay buffer for reinforcement learning that runs as a service."),
		kong.DefaultEnvars("REPLAYRING"),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
	)
}

// newBallast spaces out garbage collections for as long as it is kept alive. Tables lie outside the Go heap, which is then
// so small that it would be collected many times a second, and that doubles a sample's p99. The ballast is never touched.
func newBallast() []byte { return make([]byte, 32<<20) }

func main() {
	parser := newParser(&commands{})
	args := os.Args[1:]
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parser.Parse(args)
	parser.FatalIfErrorf(err)
	parser.FatalIfErrorf(command.Run())
}
