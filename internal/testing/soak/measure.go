package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

const mebibyte = 1 << 20

// reading is the server's resources at one moment. Sizes are in MiB.
type reading struct {
	resident, heap, driver, directory         float64
	objects, goroutines, threads, descriptors float64
	inFlight                                  float64 // requests, as the proxy sees them
}

// measure adds a reading to the gauges, and checks the data directory against the bound in docs/operate/durability.md.
func (s *soak) measure(ctx context.Context, quarter int) error {
	// Each connection has a descriptor and a goroutine, which are no leak.
	open, awaitingReply := float64(s.server.proxy.open.Load()), float64(s.server.proxy.awaitingReply.Load())
	metrics, err := scrape(ctx, s.server.instance.address)
	if err != nil {
		return err
	}
	driver, driverResident, err := simulatedDriverMemory(s.server.instance.process.Pid)
	if err != nil {
		return err
	}
	directory, err := directorySize(filepath.Join(s.server.dir, "data"))
	if err != nil {
		return err
	}
	metric := func(name string) float64 {
		if metrics[name] <= 0 {
			err = errors.Join(err, fmt.Errorf("the server has no metric %s", name))
		}
		return metrics[name]
	}
	now := reading{
		resident:    (metric("process_resident_memory_bytes") - driverResident) / mebibyte,
		heap:        metric("go_memstats_next_gc_bytes") / mebibyte,
		driver:      driver / mebibyte,
		directory:   directory / mebibyte,
		goroutines:  metric("go_goroutines") - open,
		inFlight:    awaitingReply,
		objects:     metric("go_memstats_heap_objects"),
		threads:     metric("go_threads"),
		descriptors: metric("process_open_fds") - open,
	}
	if bound := (logFactor+3)*metric("replayring_reserved_bytes") + 256*mebibyte; directory > bound {
		return fmt.Errorf("the data directory holds %.0f bytes, and its bound is %.0f", directory, bound)
	}
	for _, g := range s.gauges {
		g.add(quarter, now)
	}
	return err
}

// scrape returns the server's gauges, and fails if it has counted an internal error.
func scrape(ctx context.Context, address string) (map[string]float64, error) {
	ctx, cancel := context.WithTimeout(ctx, hangTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil {
		return nil, fmt.Errorf("/metrics answered %s: %w", response.Status, err)
	}
	values := map[string]float64{}
	for name, family := range families {
		for _, metric := range family.GetMetric() {
			values[name] = metric.GetGauge().GetValue()
			for _, label := range metric.GetLabel() {
				if label.GetName() == "code" && label.GetValue() == "internal" {
					return nil, fmt.Errorf("the server has counted an internal error: %s %v", name, metric.GetLabel())
				}
			}
		}
	}
	return values, nil
}

func directorySize(dir string) (size float64, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil { // a snapshot may have removed the file
			size += float64(info.Size())
		}
	}
	return size, err
}

var simulatedAllocation = regexp.MustCompile(`(?s)memfd:cudasim.*?\nSize: +(\d+) kB.*?\nRss: +(\d+) kB`)

// simulatedDriverMemory returns the working memory, pinned or on the device, that a process holds of the simulated
// CUDA driver. Its pages become resident one by one as they are used, which would look like a leak.
func simulatedDriverMemory(pid int) (allocated, resident float64, err error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	for _, found := range simulatedAllocation.FindAllStringSubmatch(string(maps), -1) {
		size, _ := strconv.ParseFloat(found[1], 64) // digits always parse
		rss, _ := strconv.ParseFloat(found[2], 64)
		allocated, resident = allocated+1024*size, resident+1024*rss
	}
	return allocated, resident, err
}
