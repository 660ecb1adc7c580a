package api

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

const maxTimeout = 5 * time.Minute

// parseQuery gives each parameter's one value. Those that are lists may repeat, and are joined.
func parseQuery(raw string) (map[string]string, error) {
	if raw == "" {
		return nil, nil
	}
	query, err := url.ParseQuery(raw)
	if err != nil {
		return nil, fault.Malformed.Errorf("malformed query: %w", err)
	}
	params := make(map[string]string, len(query))
	for name, values := range query {
		if len(values) > 1 && name != "fields" && !graph.IsList(name) {
			return nil, fault.Invalid.Errorf("the parameter %q is given %d times, want it once", name, len(values))
		}
		// An unset shell variable gives "epoch=", which must not turn that check off in silence.
		if values[0] == "" && name != "fields" {
			return nil, fault.Invalid.Errorf("the parameter %q has no value", name)
		}
		params[name] = strings.Join(values, ",")
	}
	return params, nil
}

// onlyParams parses the query of a route that takes no tensors.
func onlyParams(r *http.Request, known ...string) (map[string]string, error) {
	params, err := parseQuery(r.URL.RawQuery)
	for _, name := range slices.Sorted(maps.Keys(params)) {
		if !slices.Contains(known, name) {
			return nil, fault.Invalid.Errorf("unknown parameter %q; this route takes %q", name, known)
		}
	}
	return params, err
}

// noParams refuses a request that has any parameter.
func noParams(next grantedRoute) grantedRoute {
	return func(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
		if _, err := onlyParams(r); err != nil {
			return err
		}
		return next(w, r, grant)
	}
}

// parseRequest reads the parameters that all data routes share, and leaves the rest to the program.
func parseRequest(query string) (request graph.Request, err error) {
	if request.Params, err = parseQuery(query); err != nil {
		return request, err
	}
	take := func(name string) (string, bool) {
		value, given := request.Params[name]
		delete(request.Params, name)
		return value, given
	}
	request.Epoch, _ = take("epoch")
	if list, given := take("fields"); given {
		request.Fields = append([]string{}, strings.FieldsFunc(list, func(c rune) bool { return c == ',' || c == ' ' })...)
	}
	if text, given := take("timeout"); given {
		request.Timeout, err = time.ParseDuration(text)
		if err != nil || request.Timeout < 0 || request.Timeout > maxTimeout {
			return request, fault.Invalid.Errorf("timeout is %q, want a duration with its unit, such as 200ms or 1.5s, of at most 5m", text)
		}
	}
	// A variable's own parameter after is a version, which has no colon.
	if writer, seq, isRequest := strings.Cut(request.Params["after"], ":"); isRequest {
		text, _ := take("after")
		request.After.Writer = writer
		if request.After.Seq, err = strconv.ParseInt(seq, 10, 64); err != nil || request.After.Seq < -1 || writer == "" {
			return request, fault.Invalid.Errorf("after is %.200q, want WRITER:SEQ of a request that was acknowledged", text)
		}
	}
	if keep, given := take("keep"); given {
		if request.ForgetReply = keep == "false"; keep != "false" && keep != "true" {
			return request, fault.Invalid.Errorf("keep is %.40q, want true or false", keep)
		}
	}
	request.Writer, _ = take("writer")
	seq, given := take("seq")
	if given != (request.Writer != "") {
		return request, fault.Invalid.Errorf("got only one of the parameters writer and seq, want both or neither")
	}
	if given {
		request.Seq, err = parseSeq(seq)
	}
	return request, err
}

func parseSeq(text string) (int64, error) {
	seq, err := strconv.ParseInt(text, 10, 64)
	if err != nil || seq < 0 {
		return 0, fault.Invalid.Errorf("seq is %q, want an int64 of 0 or more", text)
	}
	return seq, nil
}
