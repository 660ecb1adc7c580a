package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const parentPoll = 100 * time.Millisecond

// attach returns a context that also ends when the parent process does, or when standard input has a byte or closes.
//
// Both checks are needed: a fork of the parent can hold the pipe open, and on Windows the parent's id never changes.
// Linux's PR_SET_PDEATHSIG would not do, since it fires when the thread that started this process ends.
func attach(ctx context.Context) (context.Context, context.CancelFunc) {
	signal.Ignore(syscall.SIGPIPE) // logging to a dead parent's pipe must not kill the server before its last sync
	ctx, cancel := context.WithCancel(ctx)
	parent := os.Getppid()
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1)) // a byte, the end and an error all mean stop
		cancel()
	}()
	go func() {
		for ctx.Err() == nil && os.Getppid() == parent {
			time.Sleep(parentPoll)
		}
		cancel()
	}()
	return ctx, cancel
}
