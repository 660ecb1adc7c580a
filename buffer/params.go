package buffer

import (
	"errors"
	"math"
	"strconv"

	"github.com/replayring/replayring/buffer/internal/sampler"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Params are the parameters of a call, from a query or from a graph's node. Each op uses some of them.
type Params struct {
	n       int
	since   int  // of an append; -1 for none
	offline bool // of an append: the rate limit neither holds its rows nor counts them
	sampler sampler.Params
	seed    uint64
	seeded  bool
	totals  bool
	leaves  bool // the sample must take no row out

	// These say which rows a read takes its fields from.
	nStep        int // 0 for none
	gamma        float64
	future       []string // fields
	steps        stepList
	padsWithEdge bool

	// These are a scan's.
	from, newest int
	episode      int // the id of one of its rows, if inEpisode
	inEpisode    bool
	gaps         bool

	// These are for consumers.
	consumer string
	atLeast  int // -1 for n
	budget   budget
	failed   bool

	// These are for groups.
	groupVersion int // -1 if an append gives none
	below        int

	// Version is for the routes of variables.
	Version int
}

// IsOffline reports whether an append is to pass the rate limit by.
func (p *Params) IsOffline() bool { return p.offline }

// ParamSet is the parameters that an op takes. The zero value takes none.
type ParamSet struct {
	ByName   map[string]Param
	Defaults Params
	Required string // the one that has no default, if any
	Needs    []Need
	// A call that gives the parameter named by Switch has SwitchedDefaults in place of Defaults.
	Switch           string
	SwitchedDefaults Params
}

// Need says that a parameter would do nothing without another, and what to do about that.
type Need struct{ Param, Other, Hint string }

// Param is one parameter.
type Param struct {
	// Parse sets it from text. Its error says what it wants.
	Parse func(p *Params, text string) error
	// Operand says what a graph may compute it from. It may always be a literal.
	Operand Operand
	// Placeholder, unless nil, sets it to a value that passes validation, for a graph that computes it at run time.
	Placeholder func(*Params)
	// IsList says that its text is separated by commas, and that a query may repeat it.
	IsList bool
	// IsID says that it is the id of a row, which a rewind may have lost.
	IsID bool
}

// Operand is a kind of scalar.
type Operand uint8

// The kinds, each of which includes the one before.
const (
	NoOperand Operand = iota
	IntegerOperand
	RealOperand
)

// DefaultsFor returns the parameters of a call before those that it gives are set.
func (s *ParamSet) DefaultsFor(given func(name string) bool) Params {
	if s.Switch != "" && given(s.Switch) {
		return s.SwitchedDefaults
	}
	return s.Defaults
}

// Set sets a known parameter from text.
func (s *ParamSet) Set(p *Params, name, text string) error {
	if err := s.ByName[name].Parse(p, text); err != nil {
		return fault.Invalid.Errorf("%s is %.100q, %w", name, text, err)
	}
	return nil
}

// CheckNeeds refuses a parameter that is given without the one that it needs.
func (s *ParamSet) CheckNeeds(given func(name string) bool) error {
	for _, n := range s.Needs {
		if given(n.Param) && !given(n.Other) {
			return fault.Invalid.Errorf("%s does nothing without %s; %s", n.Param, n.Other, n.Hint)
		}
	}
	return nil
}

// intParam is a whole number within bounds, which a graph may compute. See Param for the placeholder.
func intParam(field func(*Params) *int, least, most, placeholder int) Param {
	parse := func(p *Params, text string) (err error) {
		if *field(p), err = schema.ParseInt(text); err != nil || *field(p) < least || *field(p) > most {
			return fault.Invalid.Errorf("want a whole number from %d to %d", least, most)
		}
		return nil
	}
	return Param{Parse: parse, Operand: IntegerOperand, Placeholder: func(p *Params) { *field(p) = placeholder }}
}

// floatParam is a number from 0 to a bound, which a graph may compute.
func floatParam(field func(*Params) *float64, most float64) Param {
	return Param{Operand: RealOperand, Parse: func(p *Params, text string) (err error) {
		if *field(p), err = strconv.ParseFloat(text, 64); err != nil || math.IsNaN(*field(p)) || *field(p) < 0 || *field(p) > most {
			return fault.Invalid.Errorf("want a number from 0 to %.3g", most)
		}
		return nil
	}}
}

// VersionParams is the one parameter of a variable's route, which is -1 unless given.
func VersionParams(name string, least int) ParamSet {
	version := intParam(func(p *Params) *int { return &p.Version }, least, math.MaxInt64, 0)
	return ParamSet{Defaults: Params{Version: -1}, ByName: map[string]Param{name: version}}
}

func parseBool(into *bool, text string) (err error) {
	if *into, err = strconv.ParseBool(text); err != nil {
		return errors.New("want true or false")
	}
	return nil
}
