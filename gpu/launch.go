//go:build cuda

package gpu

import (
	_ "embed"
	"fmt"
	"strings"
	"unsafe"

	"gorgonia.org/cu"
)

//go:embed kernels/kernels.ptx
var ptx string

const (
	blockThreads = 256
	warpThreads  = 32
	// This is a few times the blocks that a multiprocessor runs at once, so it stays busy when some end early.
	blocksPerMultiprocessor = 32
)

type kernel struct {
	function cu.Function
	name     string
	arity    int
}

type kernels struct {
	module          cu.Module
	multiprocessors int

	gather, scatter, draw, walk, match, conversion, elementwise, reduce, matmul, discount kernel
}

// load compiles the PTX for the current context's GPU, and finds the kernels in it.
func (k *kernels) load() error {
	entries := map[string]*kernel{
		"gather": &k.gather, "scatter": &k.scatter, "draw": &k.draw, "walk": &k.walk, "match": &k.match, "conversion": &k.conversion,
		"map": &k.elementwise, "reduce": &k.reduce, "matmul": &k.matmul, "discount": &k.discount,
	}
	module, err := cu.LoadData(ptx)
	if err != nil {
		return err
	}
	k.module = module
	for name, entry := range entries {
		*entry = kernel{name: name, arity: arityOf(name)}
		if entry.function, err = module.Function(name); err != nil {
			return err
		}
	}
	return nil
}

// arityOf counts a kernel's parameters in the PTX.
func arityOf(name string) int {
	_, rest, _ := strings.Cut(ptx, ".entry "+name+"(")
	parameters, _, _ := strings.Cut(rest, ")")
	return strings.Count(parameters, ".param ")
}

// launch queues k with a thread for each piece of work, up to a limit for this GPU. Past that, each thread loops.
func (s *stream) launch(k kernel, pieces int, values ...uint64) error {
	if len(values) != k.arity { // the driver would read past the list
		panic(fmt.Sprintf("gpu: kernel %s takes %d arguments, not %d", k.name, k.arity, len(values)))
	}
	s.arguments, s.pointers = append(s.arguments[:0], values...), s.pointers[:0]
	for i := range s.arguments {
		s.pointers = append(s.pointers, unsafe.Pointer(&s.arguments[i]))
	}
	threads := min(roundUp(pieces, warpThreads), blockThreads)
	blocks := min(divideUp(pieces, threads), s.card.kernels.multiprocessors*blocksPerMultiprocessor)
	return s.queue("launching a kernel", func(handle cu.Stream) error {
		return k.function.Launch(blocks, 1, 1, threads, 1, 1, 0, handle, s.pointers)
	})
}
