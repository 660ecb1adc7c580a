package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/tensor"
)

type serveCommand struct {
	Listen      []string `default:"127.0.0.1:7420" help:"HOST:PORT or unix:PATH. May repeat."`
	Device      string   `default:"cpu" help:"Where tables and variables go: cpu, cuda, cuda:N, or auto, which is cuda if that GPU is usable, else cpu."`
	GPUWait     string   `default:"block" enum:"block,yield" help:"How to wait for a GPU: block (sleep) or yield (poll, which keeps a core busy)."`
	Config      string   `placeholder:"FILE" help:"YAML with tables, variables, graphs, sources and tokens."`
	MemoryLimit byteSize `placeholder:"SIZE" help:"Memory for all tables and variables, such as 512MiB. When given, it also caps each GPU. Default: 80% of what is available."`
	MaxBody     byteSize `default:"256MiB" help:"The largest request, after decompression, and the largest reply."`
	Attached    bool     `env:"-" help:"For a parent process: print the first URL once ready, and stop when the parent ends or standard input has a byte or closes."`

	DataDir   string `group:"Durability" placeholder:"DIR" help:"Keep everything here across restarts. Without it nothing is kept."`
	Fsync     string `group:"Durability" default:"interval" enum:"interval,always" help:"When the log reaches the disk: interval (twice a second) or always (before each reply)."`
	LogFactor count  `group:"Durability" default:"4" help:"Take a snapshot when the log is this many times the size of the tables."`

	ScratchDir   string   `group:"Tables on disk" placeholder:"DIR" help:"Where tables whose device is disk keep their rows while the server runs. Default: --data-dir, or else the user's cache folder."`
	ScratchLimit byteSize `group:"Tables on disk" placeholder:"SIZE" help:"Room for all tables on disk. Default: 80% of what would be free without them."`

	Token     string   `group:"Access" help:"A bearer token that may do everything. With no token, only this user and root get in."`
	Insecure  bool     `group:"Access" help:"With no token, let anybody in: other users of this machine, and other machines."`
	AllowHost []string `group:"Access" placeholder:"NAME" help:"With no token, a further name to answer to, besides addresses, localhost and this machine's. * is any. May repeat."`
	TLSCert   string   `group:"Access" placeholder:"FILE" and:"tls" help:"Serve HTTPS with this PEM certificate chain."`
	TLSKey    string   `group:"Access" placeholder:"FILE" and:"tls" help:"The certificate's PEM private key."`

	NoSharedMemory  bool `group:"Access" help:"Share no memory with clients on this machine."`
	ProxiedSessions bool `group:"Access" help:"Allow sessions through a proxy, which then no longer sees the calls."`

	LogFormat string     `group:"Logs" default:"text" enum:"text,json" help:"text or json, on standard error."`
	LogLevel  slog.Level `group:"Logs" default:"info" help:"debug (which shows refused requests), info, warn or error."`

	Max             limitFlags    `group:"Limits" embed:"" prefix:"max-"`
	TransferTimeout time.Duration `group:"Limits" default:"2m" help:"Time for a client to send a request, and again to read the reply."`
	IdleTimeout     time.Duration `group:"Limits" default:"30m" help:"Time for which an HTTP connection, or a session on one, may go unused."`
}

type limitFlags struct {
	Rank               count         `default:"8" help:"Axes of a field."`
	Fields             count         `default:"256" help:"Fields in a table."`
	JSONDepth          count         `default:"64" help:"Nesting of a JSON body."`
	Header             byteSize      `default:"1MiB" help:"Header of a safetensors body."`
	Nodes              count         `default:"4096" help:"Nodes in a graph."`
	Iterations         count         `default:"100000" help:"Loop iterations in one run."`
	RunTime            time.Duration `default:"5s" help:"Time for one run, not counting its wait for readiness."`
	WorkingMemory      byteSize      `placeholder:"SIZE" help:"Memory for one run. Default: 4 times --max-body."`
	TotalWorkingMemory byteSize      `placeholder:"SIZE" help:"Memory for all runs, and their replies until those are read. Default: 2 times --max-working-memory."`
	InFlight           byteSize      `placeholder:"SIZE" help:"All request bodies held at once. Default: 4 times --max-body."`
	Shared             byteSize      `placeholder:"SIZE" help:"Memory shared with clients on this machine. Default: 4 times --max-body."`
	Tables             count         `default:"1024" help:"Tables."`
	Variables          count         `default:"16384" help:"Variables."`
	Graphs             count         `default:"1024" help:"Graphs."`
	Writers            count         `default:"65536" help:"Writers whose last seq is remembered."`
	Waiters            count         `default:"16384" help:"Requests that wait at once."`
	Connections        count         `default:"20000" help:"Open HTTP connections."`
	Sessions           count         `default:"4096" help:"Open sessions on shared memory."`
	HTTPHeader         byteSize      `default:"64KiB" help:"First line and headers of an HTTP request."`
}

// Validate is called by kong once the flags are read.
func (c *serveCommand) Validate() error {
	switch {
	case c.Fsync == "always" && c.DataDir == "":
		return errors.New("--fsync always needs --data-dir: without it nothing is kept")
	case c.Max.RunTime <= 0 || c.TransferTimeout <= 0 || c.IdleTimeout <= 0:
		return errors.New("--max-run-time, --transfer-timeout and --idle-timeout must be above zero")
	case c.Max.InFlight != 0 && c.Max.InFlight <= 3*c.MaxBody: // one compressed body holds up to three buffers: itself, and two while its output grows
		return fmt.Errorf("--max-in-flight is %s, want more than 3 times --max-body, which is %s", c.Max.InFlight, c.MaxBody)
	case c.Max.TotalWorkingMemory != 0 && c.Max.TotalWorkingMemory < c.workingMemory():
		return fmt.Errorf("--max-total-working-memory is %s, want at least --max-working-memory, which is %s", c.Max.TotalWorkingMemory, c.workingMemory())
	}
	for i, name := range c.AllowHost {
		if c.AllowHost[i] = strings.TrimSuffix(strings.TrimSpace(name), "."); !hostName.MatchString(c.AllowHost[i]) {
			return fmt.Errorf("--allow-host is %q, want a whole name with no scheme or port, such as replay.example, or *", name)
		}
	}
	c.Token = strings.TrimSpace(c.Token) // one from a file often ends in a newline, which no HTTP header could match
	return nil
}

var hostName = regexp.MustCompile(`^([\w.-]+|\*)$`)

func (c *serveCommand) workingMemory() byteSize { return cmp.Or(c.Max.WorkingMemory, 4*c.MaxBody) }

func (c *serveCommand) engineLimits() graph.Limits {
	return graph.Limits{
		Rank:         int(c.Max.Rank),
		Fields:       int(c.Max.Fields),
		Nodes:        int(c.Max.Nodes),
		Iterations:   int(c.Max.Iterations),
		RunTime:      c.Max.RunTime,
		WorkingBytes: int(c.workingMemory()),
		ReplyBytes:   int(c.MaxBody),
		Tables:       int(c.Max.Tables),
		Variables:    int(c.Max.Variables),
		Graphs:       int(c.Max.Graphs),
		Writers:      int(c.Max.Writers),
		Waiters:      int(c.Max.Waiters),

		TotalWorkingBytes: int(c.Max.TotalWorkingMemory),
	}
}

func (c *serveCommand) decoderLimits() tensor.Limits {
	return tensor.Limits{Rank: int(c.Max.Rank), Tensors: int(c.Max.Fields), Depth: int(c.Max.JSONDepth), HeaderBytes: int(c.Max.Header)}
}

// byteSize is a flag such as 512MiB, 2GB or 4096. It is zero only when not given.
type byteSize int

func (s *byteSize) UnmarshalText(text []byte) error {
	size, err := humanize.ParseBytes(string(text))
	// The library drops commas, and so would read 1,5GiB as 15 GiB.
	if err != nil || strings.Contains(string(text), ",") || size == 0 || size > math.MaxInt/8 {
		return fmt.Errorf("got %q, want a size above zero, such as 512MiB or 1.5GB", text)
	}
	*s = byteSize(size)
	return nil
}

func (s byteSize) String() string { return humanize.IBytes(uint64(s)) }

// count is a flag that is a positive integer.
type count int

func (c *count) UnmarshalText(text []byte) error {
	n, err := strconv.Atoi(string(text))
	if err != nil || n < 1 {
		return fmt.Errorf("got %q, want an integer of 1 or more", text)
	}
	*c = count(n)
	return nil
}
