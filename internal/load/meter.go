package load

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	bucketsPerE = 100              // for each factor of e in time, so a bucket is 1% wide
	buckets     = 30 * bucketsPerE // from a nanosecond to three hours
)

// Figures describe the calls of one kind. Times are in microseconds, to within 1%.
type Figures struct {
	Calls          int64   `json:"calls"`
	Rows           int64   `json:"rows"`
	RowsPerSecond  float64 `json:"rows_per_second"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	P50            float64 `json:"p50_us"`
	P90            float64 `json:"p90_us"`
	P99            float64 `json:"p99_us"`
	P999           float64 `json:"p999_us"`
	Max            float64 `json:"max_us"`
}

// meter is a histogram of times, which many goroutines fill at once.
type meter [buckets]atomic.Int64

func (m *meter) record(took time.Duration) {
	m[min(int(math.Log(float64(max(took, 1)))*bucketsPerE), buckets-1)].Add(1)
}

func (m *meter) figures(rowsPerCall, rowBytes int, elapsed time.Duration) (f Figures) {
	var atOrBelow [buckets]int64
	for i := range m {
		f.Calls += m[i].Load()
		atOrBelow[i] = f.Calls
	}
	if f.Calls == 0 {
		return f
	}
	percentile := func(perThousand int64) float64 {
		i := 0
		for 1000*atOrBelow[i] < perThousand*f.Calls {
			i++
		}
		return math.Round(math.Exp((float64(i)+0.5)/bucketsPerE)) / 1000
	}
	f.P50, f.P90, f.P99, f.P999, f.Max = percentile(500), percentile(900), percentile(990), percentile(999), percentile(1000)
	f.Rows = f.Calls * int64(rowsPerCall)
	f.RowsPerSecond = float64(f.Rows) / elapsed.Seconds()
	f.BytesPerSecond = f.RowsPerSecond * float64(rowBytes)
	return f
}
