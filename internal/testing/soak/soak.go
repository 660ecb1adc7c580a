package main

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/replayring/replayring/client"
)

// soak is the state that the writers, the trainers and the faults share.
type soak struct {
	settings
	server                 *server
	broker                 *broker
	client                 *client.Client // through the server's proxy
	replay, windows, queue *table
	work                   work
	gauges                 []*gauge
	snapshotNow            chan struct{}

	began   time.Time
	loading context.Context // ends with the duration. Calls in flight are then finished, not abandoned
	written atomic.Bool     // set once every row that was sent has been acknowledged
}

// soakIn does the whole soak with the server's files in dir, and returns the first failure.
func soakIn(ctx context.Context, options settings, dir string) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	random := rand.New(rand.NewPCG(options.seed, 0))
	s := &soak{
		settings: options, gauges: newGauges(), snapshotNow: make(chan struct{}),
		replay:  &table{"replay", newLedger(replayCapacity)},
		windows: &table{"windows", newLedger(windowsCapacity)},
		queue:   &table{"queue", newLedger(queueCapacity)},
	}
	httpProxy, err := newProxy(200, forkRandom(random))
	if err != nil {
		return err
	}
	defer httpProxy.Close()
	kafkaProxy, err := newProxy(300, forkRandom(random))
	if err != nil {
		return err
	}
	defer kafkaProxy.Close()
	if s.broker, err = newBroker(kafkaProxy); err != nil {
		return err
	}
	defer s.broker.close()
	address := "http://" + httpProxy.Addr().String()
	if s.sessions {
		gateway := newGateway(httpProxy.Addr().String())
		defer gateway.Close()
		address = gateway.URL
	}
	if s.client, err = client.New(address, client.Options{Retry: hangTimeout}); err != nil {
		return err
	}
	config, err := configuration(s.broker.cluster.ListenAddrs())
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(dir, "server.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	s.server = &server{binary: s.binary, dir: dir, proxy: httpProxy, log: log, fail: fail}
	if err := s.server.start(); err != nil {
		return err
	}
	defer func() { _ = s.server.stop(context.WithoutCancel(ctx), os.Kill) }() // it may have ended already
	if err := s.exercise(ctx, random); err != nil {
		fail(err)
	}
	return context.Cause(ctx)
}

func (s *soak) exercise(ctx context.Context, random *rand.Rand) error {
	if err := s.server.awaitReady(ctx); err != nil {
		return err
	}
	if s.load(ctx, random); ctx.Err() != nil {
		return ctx.Err()
	}
	if err := s.restart(ctx, syscall.SIGTERM); err != nil {
		return err
	}
	if err := s.checkFinalState(ctx); err != nil {
		return err
	}
	if err := s.server.stop(ctx, syscall.SIGTERM); err != nil {
		return err
	}
	return s.summarize()
}

// load starts the writers, the trainers, the audits and the faults, and waits for them all. The first to fail ends ctx.
func (s *soak) load(ctx context.Context, random *rand.Rand) {
	var stopLoading context.CancelFunc
	s.began = time.Now()
	s.loading, stopLoading = context.WithTimeout(ctx, s.duration)
	defer stopLoading()

	var writers, others sync.WaitGroup
	start := func(group *sync.WaitGroup, task func(context.Context, *rand.Rand) error) {
		own := forkRandom(random)
		group.Go(func() {
			if err := task(ctx, own); err != nil {
				s.server.fail(err)
			}
		})
	}
	write := func(count int, t *table, deliver delivery) {
		for range count {
			start(&writers, func(ctx context.Context, random *rand.Rand) error { return s.write(ctx, random, t, deliver) })
		}
	}
	write(httpWriters/2, s.replay, s.appendTo(s.replay, replayRows))
	write(httpWriters/4, s.windows, s.observe)
	write(httpWriters/4, s.queue, s.appendTo(s.queue, rowsOf))
	for range kafkaWriters {
		write(1, s.replay, s.broker.produce(forkRandom(random)))
	}
	train := func(name string, step func(context.Context, *caller) error) {
		start(&others, func(ctx context.Context, random *rand.Rand) error { return s.train(ctx, random, name, step) })
	}
	train("priorities", (&priorities{soak: s, random: forkRandom(random)}).step)
	train("windows", s.sampleWindows)
	train("learner", s.learn)
	start(&others, s.drainQueue)
	for _, ring := range []*table{s.replay, s.windows} {
		start(&others, func(ctx context.Context, _ *rand.Rand) error { return s.audit(ctx, ring) })
	}
	start(&others, s.killOrMeasure)
	start(&others, s.snapshot)
	others.Go(s.printProgress)

	writers.Wait()
	s.written.Store(true)
	others.Wait()
}
