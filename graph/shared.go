package graph

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// SharedInput is an input in GPU memory that another process may write at any time. It may have any dtype
// and any alignment, and is converted as a body's tensors are. Whatever a run checks or logs of it is a copy.
type SharedInput struct {
	Name string
	device.Array
}

// Device returns the device of the table whose route this is.
func (p *Program) Device() (device.Device, error) {
	if !p.movesRows {
		return nil, fault.Invalid.Errorf("%s: %s is not a route that moves a table's rows", p.label, p.verb)
	}
	return p.engine.device(p.of.device)
}

// takeShared sets the registers of the shared inputs, before an attempt takes its locks. It makes at most
// one launch for the copies, one for the conversions, and one wait for whatever the host must see.
func (r *run) takeShared() error {
	if len(r.shared) == 0 {
		return nil
	}
	conversions, mayMisfit, err := r.copyShared()
	if err != nil {
		return err
	}
	misfit, err := r.convert(conversions, mayMisfit)
	if err != nil {
		return err
	}
	waits := slices.ContainsFunc(r.shared, func(shared SharedInput) bool {
		in, _ := r.sharedRegister(shared)
		return in.onHost
	})
	for _, shared := range r.shared {
		if in, register := r.sharedRegister(shared); in.onHost || waits && in.followed && r.program.isAppend {
			data, err := r.work.Download(register.Span)
			if err != nil {
				return err
			}
			register.Span = device.HostSpan(data)
		}
	}
	if err := r.work.AwaitDownloads(); err != nil || !slices.Contains(misfit, 1) {
		return err
	}
	return r.convertOnHost()
}

// sharedRegister returns where a shared input goes. Its name was checked by bind.
func (r *run) sharedRegister(shared SharedInput) (input, *device.Array) {
	in, _ := r.program.input(shared.Name)
	return in, &r.registers[in.register]
}

// copyShared points each shared input's register at memory of the wanted dtype. It queues the plain copies,
// and returns the conversions that are still to be made. An append with no journal only moves a field's
// bytes to the ring, so it needs no copy of them.
func (r *run) copyShared() (conversions []device.Conversion, mayMisfit bool, err error) {
	onlyMoves := r.program.isAppend && r.engine.journal == nil
	r.columns = r.columns[:0]
	for _, shared := range r.shared {
		in, register := r.sharedRegister(shared)
		source := shared.Array
		if source.DType == tensor.Bool {
			if err := tensor.CheckBools(shared.Name, in.dtype); err != nil {
				return nil, false, err
			}
		}
		// A bool's byte may be neither 0 nor 1.
		converts := source.DType != in.dtype || in.dtype == tensor.Bool && (!onlyMoves || !in.normalized)
		aligned := source.Address%uint64(source.DType.Size()) == 0
		if !aligned || !converts && !onlyMoves {
			if source.Span, err = r.work.Alloc(source.GPU, source.Size); err != nil {
				return nil, false, err
			}
			r.columns = append(r.columns, device.Whole(shared.Span, source.Span))
		}
		taken := source
		if converts {
			if taken, err = r.work.Array(source.GPU, in.dtype, source.Shape); err != nil {
				return nil, false, err
			}
			conversions = append(conversions, device.Conversion{Out: taken, In: source})
			mayMisfit = mayMisfit || !in.dtype.Holds(source.DType)
		}
		register.DType, register.Span = in.dtype, taken.Span
	}
	return conversions, mayMisfit, r.work.Gather(r.columns)
}

// convert queues the conversions. If they need checking it returns a download of the verdict.
func (r *run) convert(conversions []device.Conversion, check bool) (misfit []byte, err error) {
	if len(conversions) == 0 {
		return nil, nil
	}
	gpu := conversions[0].In.GPU
	var verdict device.Span
	if check {
		if verdict, err = r.work.Alloc(gpu, 1); err != nil {
			return nil, err
		}
	}
	stream, err := r.work.Stream(gpu)
	if err != nil {
		return nil, err
	}
	if err := stream.Convert(conversions, verdict); err != nil {
		return nil, err
	}
	return r.work.Download(verdict)
}

// convertOnHost follows a GPU's verdict that some value does not fit, since only the host can say which.
func (r *run) convertOnHost() error {
	for _, shared := range r.shared {
		in, register := r.sharedRegister(shared)
		if in.dtype.Holds(shared.DType) {
			continue
		}
		data, err := device.Read[byte](&r.work, shared.Span)
		if err != nil {
			return err
		}
		converted, err := tensor.Convert(tensor.Tensor{Name: shared.Name, DType: shared.DType, Shape: shared.Shape, Data: data}, in.dtype)
		if err != nil {
			return err
		}
		// Another input may be the one at fault, or the client may have rewritten the slot. Either way, use what was checked.
		register.Span = device.HostSpan(converted.Data)
	}
	return nil
}
