/** @import { ErrorCode } from "../d4r.js" */

export class D4rError extends Error {
  /**
   * @param {ErrorCode} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.name = "D4rError";
    this.code = code;
  }
}
