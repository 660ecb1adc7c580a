package main

import (
	"fmt"
	"slices"
)

const leastReadings = 8 // in each quarter that is judged

// gauge is something that must stay flat through the calm.
type gauge struct {
	name  string
	slack float64 // the rise that is put down to chance
	read  func(reading) float64
	// perRequest is the most that a request in flight may rightly hold. One that is still in a socket holds nothing.
	perRequest  float64
	quarters    [4][]float64
	lastAtLeast []float64 // the last quarter, less all that its requests may hold
}

// newGauges allows the most to memory, whose pools follow the number of requests in flight.
// A small leak in each request shows in the objects.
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

// floor is the lower quartile. A leak raises it, and bursts and the sawtooth of a collector or a log do not.
func floor(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/4]
}

// judge compares the last quarter with the second. The first is for warming up.
func (g *gauge) judge() error {
	if n := min(len(g.quarters[1]), len(g.quarters[3])); n < leastReadings {
		return fmt.Errorf("too little work: %d readings of %s in a quarter of the calm, want %d", n, g.name, leastReadings)
	}
	if early, late := floor(g.quarters[1]), floor(g.lastAtLeast); late > early+g.slack {
		return fmt.Errorf("%s grew from %.1f to %.1f, and %.0f more is the most allowed", g.name, early, late, g.slack)
	}
	return nil
}
