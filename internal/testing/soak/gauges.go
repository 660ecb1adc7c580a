package main

import (
	"fmt"
	"slices"
)

const minReadings = 8 // in each quarter that is judged

// gauge is a resource of the server that must not grow during the steady phase.
type gauge struct {
	name  string
	slack float64 // the rise that is allowed as noise
	read  func(reading) float64
	// perRequest is the most that one request in flight may add. It may also add nothing, while it is still in a socket.
	// So it is subtracted from the late readings and not from the early ones, and load is never taken for a leak.
	perRequest  float64
	quarters    [4][]float64 // the readings in each quarter of the steady phase
	lastAtLeast []float64    // those of the last quarter, minus perRequest for each request in flight
}

// newGauges gives memory the most slack, because its pools grow with the number of requests in flight.
// A small leak in each request still shows in the count of objects.
func newGauges() []*gauge {
	return []*gauge{
		{name: "resident memory, MiB", slack: 32, read: func(r reading) float64 { return r.resident }},
		{name: "Go heap's goal, MiB", slack: 32, read: func(r reading) float64 { return r.heap }},
		{name: "Go heap's objects, thousands", slack: 40, read: func(r reading) float64 { return r.objects / 1000 }},
		{name: "simulated driver's working memory, MiB", slack: 16, read: func(r reading) float64 { return r.driver }},
		{name: "goroutines, less one a connection", slack: 8, perRequest: 1, read: func(r reading) float64 { return r.goroutines }},
		{name: "threads", slack: 10, read: func(r reading) float64 { return r.threads }},
		{name: "descriptors, less one a connection", slack: 4, read: func(r reading) float64 { return r.descriptors }},
		{name: "data directory, MiB", slack: 16, read: func(r reading) float64 { return r.directory }},
	}
}

func (g *gauge) add(quarter int, r reading) {
	g.quarters[quarter] = append(g.quarters[quarter], g.read(r))
	if quarter == 3 {
		g.lastAtLeast = append(g.lastAtLeast, g.read(r)-g.perRequest*r.inFlight)
	}
}

// lowerQuartile rises with a leak, but not with bursts or with the sawtooth of the garbage collector or the log.
func lowerQuartile(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/4]
}

// check compares the last quarter with the second. The first is left for warming up.
func (g *gauge) check() error {
	if n := min(len(g.quarters[1]), len(g.quarters[3])); n < minReadings {
		return fmt.Errorf("too little work: %d readings of %s in a quarter of the steady phase, want %d", n, g.name, minReadings)
	}
	if early, late := lowerQuartile(g.quarters[1]), lowerQuartile(g.lastAtLeast); late > early+g.slack {
		return fmt.Errorf("%s grew from %.1f to %.1f, and %.0f more is the most allowed", g.name, early, late, g.slack)
	}
	return nil
}
