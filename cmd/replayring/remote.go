package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/textfile"
)

// remoteFlags are the flags of a command that asks a server and prints the answer.
type remoteFlags struct {
	URL    string        `group:"Server" default:"http://127.0.0.1:7420" help:"http://HOST:PORT, https://HOST:PORT or unix:PATH."`
	Token  string        `group:"Server" help:"The bearer token. Prefer the variable, since other users can read a command line."`
	CAFile string        `group:"Server" placeholder:"FILE" help:"PEM certificates to trust in place of the system's."`
	Retry  time.Duration `group:"Server" default:"2s" help:"How long to keep trying a server that is unreachable or restoring."`
	formatFlag
}

func (f *remoteFlags) connect() (*replay.Client, error) {
	options := replay.Options{Token: f.Token, Retry: f.Retry}
	if f.Retry == 0 {
		options.Retry = -1
	}
	if f.CAFile != "" {
		authorities, err := textfile.Authorities(f.CAFile)
		if err != nil {
			return nil, fmt.Errorf("--ca-file: %w", err)
		}
		options.TLS = &tls.Config{RootCAs: authorities}
	}
	return replay.New(f.URL, options)
}

// ask prints what question returns. A signal ends its context, and a second one the process.
func (f *remoteFlags) ask(question func(context.Context, *replay.Client) (answer, error)) error {
	server, err := f.connect()
	if err != nil {
		return f.print(answer{}, err)
	}
	defer server.Close()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	context.AfterFunc(ctx, stop) // restores the default handling, for a second signal
	a, err := question(ctx, server)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = interruption(err)
	}
	return f.print(a, advise(err))
}

// interruption explains the error of a command that a signal has ended, and keeps what else it says.
func interruption(err error) error {
	return fault.Unavailable.Errorf("%s; the server gives up what it had not finished",
		strings.Replace(err.Error(), context.Canceled.Error(), "interrupted", 1))
}

// advise adds the next step to a failure to reach the server.
func advise(err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	network, _ := errors.AsType[*net.OpError](err)
	switch {
	case untrusted:
		return fmt.Errorf("%w; --ca-file names the certificates to trust", err)
	case notTLS:
		return fmt.Errorf("%w; try --url with http://", err)
	case network != nil && network.Op == "dial":
		return fmt.Errorf("%w; start a server with `replayring serve`, or name one with --url", err)
	case errors.Is(err, replay.Unauthorized):
		return fmt.Errorf("%w; set REPLAYRING_TOKEN or --token", err)
	}
	return err
}
