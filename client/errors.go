package client

import "fmt"

// Code is a kind of failure. It is an error itself, so errors.Is(err, client.NotReady) works.
type Code string

// The codes, as the server spells them.
const (
	Malformed      Code = "malformed"
	Unauthorized   Code = "unauthorized"
	Forbidden      Code = "forbidden"
	NotFound       Code = "not_found"
	Conflict       Code = "conflict"
	Aborted        Code = "aborted"
	AlreadyApplied Code = "already_applied"
	TooLarge       Code = "too_large"
	Invalid        Code = "invalid"
	NotReady       Code = "not_ready"
	Internal       Code = "internal"
	Unavailable    Code = "unavailable"
	OutOfSpace     Code = "out_of_space"
)

func (c Code) Error() string { return string(c) }

// Error is a failed call. A call that the server refused has changed nothing.
// After Unavailable, Internal or the end of its context, a change may or may not have been applied.
type Error struct {
	Code Code `json:"code"`
	// Status is the HTTP status, or 0 if the error did not come from the server.
	Status int    `json:"status"`
	Detail string `json:"detail"`

	cause error
}

func (e *Error) Error() string { return e.Detail }

// Is reports whether target is the error's code.
func (e *Error) Is(target error) bool { return target == error(e.Code) }

// Unwrap returns the cause, such as a network error, if there is one.
func (e *Error) Unwrap() error { return e.cause }

func (c Code) errorf(format string, args ...any) *Error {
	cause := fmt.Errorf(format, args...)
	return &Error{Code: c, Detail: cause.Error(), cause: cause}
}
