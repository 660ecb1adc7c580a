package store

import (
	"crypto/rand"
	"os"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device/host"
)

// BenchmarkRecord logs 256 MiB of batches and syncs, in turn with writing the same bytes to a plain file and
// syncing. "of-disk" is the first rate over the second. TMPDIR picks the disk.
func BenchmarkRecord(b *testing.B) {
	for _, size := range []struct {
		name  string
		width int
	}{{"control-43KB", 166}, {"pixels-14MB", 56462}} {
		b.Run(size.name, func(b *testing.B) {
			r := &rig{t: b, device: host.New(1 << 40), tuning: defaultTuning}
			r.tuning.slack = 1 << 40
			set := batch(256, size.width)
			for _, column := range set.Changes[0].Writes[0].Columns {
				must(rand.Read(column.Data))
			}
			plain := stored(set, 0)
			batches := 256 << 20 / len(plain)
			var logged, written time.Duration
			for b.Loop() {
				dir := disk(b.TempDir())
				s, f := r.start(dir), must(os.Create(dir.Path("plain")))
				logged += timed(b, batches, s.store.Sync, func() error {
					return s.store.AwaitDurable(must(s.store.Record(set)))
				})
				written += timed(b, batches, f.Sync, func() error {
					_, err := f.Write(plain)
					return err
				})
				check(b, s.stop())
				check(b, f.Close())
				check(b, os.RemoveAll(string(dir)))
			}
			megabytes := float64(b.N*batches*len(plain)) / 1e6
			b.ReportMetric(megabytes/logged.Seconds(), "log-MB/s")
			b.ReportMetric(megabytes/written.Seconds(), "disk-MB/s")
			b.ReportMetric(written.Seconds()/logged.Seconds(), "of-disk")
		})
	}
}

func timed(b *testing.B, times int, finish, work func() error) time.Duration {
	began := time.Now()
	for range times {
		check(b, work())
	}
	check(b, finish())
	return time.Since(began)
}
