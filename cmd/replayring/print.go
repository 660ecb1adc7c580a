package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"github.com/dustin/go-humanize"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
)

type formatFlag struct {
	JSON bool `help:"Print the result, or an error's code and detail, as one line of JSON."`
}

// answer is a command's result, for programs and for people.
type answer struct {
	data  any
	lines [][]string // cells, which are set in columns
}

func (a *answer) add(cells ...string) { a.lines = append(a.lines, cells) }

func (a *answer) addf(format string, args ...any) { a.add(fmt.Sprintf(format, args...)) }

// print writes an answer, or returns the error in a form that is safe to show.
func (f formatFlag) print(a answer, err error) error {
	if err != nil {
		if f.JSON {
			_ = printJSON(map[string]any{"code": codeOf(err), "detail": err.Error()}) // the error itself matters more
		}
		return errors.New(printable(err.Error()))
	}
	if f.JSON {
		return printJSON(a.data)
	}
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, cells := range a.lines {
		for i, cell := range cells {
			cells[i] = printable(cell)
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	return columns.Flush()
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[*replay.Error](err); ok {
		return string(refusal.Code)
	}
	return string(fault.CodeOf(err))
}

func printJSON(data any) error {
	text, err := json.Marshal(data)
	if err == nil {
		_, err = fmt.Println(printable(string(text)))
	}
	return err
}

// printable writes control and invisible characters as JSON escapes, so that a server's text cannot drive the terminal.
func printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}

func whole[T int | int64](n T) string { return humanize.Comma(int64(n)) }

// reservedText gives the memory of a table or variable, and its file if it has one.
func reservedText(memory, onDisk int64) string {
	if onDisk == 0 {
		return byteSize(memory).String()
	}
	return fmt.Sprintf("%s + %s on disk", byteSize(memory), byteSize(onDisk))
}
